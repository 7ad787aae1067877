"""The native backend: the C core behind the backend protocol."""

import os
from typing import Any, Literal

from vaeber.backends import sobol
from vaeber.backends.native._core import Core, has_openmp, instruction_sets
from vaeber.backends.native.quota import cpu_quota
from vaeber.backends.planner import Target, plan
from vaeber.backends.protocol import Learner, LinearEngine, LinearModel, require_backward
from vaeber.data import checks
from vaeber.data.types import Floats
from vaeber.model.graph import Graph


class NativeBackend:
    """Runs the fastest instruction set of this CPU, or the one that VAEBER_ISA names."""

    name: Literal["native", "python"] = "native"

    def __init__(self, instruction_set: str | None = None) -> None:
        available = instruction_sets()
        wanted = instruction_set or os.environ.get("VAEBER_ISA", "").lower() or available[-1]
        self.instruction_set = checks.choice(wanted, "on this CPU, VAEBER_ISA", available)
        self.core = Core(self.instruction_set, cpu_quota())

    def describe(self) -> dict[str, Any]:
        return {
            "instruction_set": self.instruction_set,
            "instruction_sets": instruction_sets(),
            "openmp": has_openmp(),
            "threads": self.core.threads(),
        }

    def ndtri(self, p: Floats, threads: int) -> Floats:
        return self.core.apply("ndtri", p, threads)

    def normal_stream(self, start: int, count: int, threads: int) -> Floats:
        return self.core.normal_stream(start, count, threads)

    def linear(self, model: LinearModel, threads: int) -> LinearEngine:
        directions = sobol.directions(model.m) if model.stream == "sobol" else None
        return self.core.linear(model, directions, threads)

    def engine(self, model: Graph) -> Learner:
        return self.core.engine(plan(model, self.target(model), False), False)

    def learner(self, model: Graph) -> Learner:
        require_backward(model)
        return self.core.engine(plan(model, self.target(model), True), True)

    def target(self, model: Graph) -> Target:
        return Target(*self.core.layout(model.dtype.itemsize), self.core.find_kernel)
