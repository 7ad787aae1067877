"""The native backend: the C core behind the backend protocol."""

import os
from typing import Any, Literal

from vaeber.backends import sobol
from vaeber.backends.native._core import Core, has_openmp, instruction_sets
from vaeber.backends.native.quota import cpu_quota
from vaeber.backends.protocol import Learner, LinearEngine, LinearModel
from vaeber.data import checks
from vaeber.data.types import Floats
from vaeber.model import Network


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

    def engine(self, network: Network) -> Learner:
        return self._network(network, trainable=False)

    def learner(self, network: Network) -> Learner:
        return self._network(network, trainable=True)

    def _network(self, network: Network, trainable: bool) -> Learner:
        m = network.latent_dim
        directions = sobol.directions(m) if m <= sobol.MAX_DIMENSIONS else None
        return self.core.engine(network, directions, trainable)
