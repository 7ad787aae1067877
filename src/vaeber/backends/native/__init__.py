"""The native backend: the C core behind the backend protocol."""

import os
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Literal

from vaeber.backends.fold import FOLDED, fold
from vaeber.backends.native._core import Core, has_openmp, instruction_sets
from vaeber.backends.native.quota import cpu_quota
from vaeber.backends.planner import plan
from vaeber.backends.protocol import Engine, Gradients, Learner, LinearEngine, LinearModel
from vaeber.backends.reach import require_backward
from vaeber.backends.rounding import chosen_layers
from vaeber.data import checks
from vaeber.model.graph import Graph, frozen_nodes

_UNDIVIDED = 128
_KEPT_MODELS, _KEPT_BYTES = 4, 2**28


class NativeBackend(Core):
    """Runs the fastest instruction set of this CPU, or the one that VAEBER_ISA names."""

    name: Literal["native", "python"] = "native"

    def __init__(self, instruction_set: str | None = None) -> None:
        available = instruction_sets()
        wanted = instruction_set or os.environ.get("VAEBER_ISA", "").lower() or available[-1]
        self.instruction_set = checks.choice(wanted, "on this CPU, VAEBER_ISA", available)
        super().__init__(self.instruction_set, cpu_quota())
        self._recent: Sequence[tuple[Any, Any, int]] = ()
        """The latest linear models: each one, its prepared form, and its bytes."""

    def describe(self) -> dict[str, Any]:
        return {
            "instruction_set": self.instruction_set,
            "instruction_sets": instruction_sets(),
            "integer_tile": self.has_integers(),
            "openmp": has_openmp(),
            "threads": self.threads(),
        }

    def linear(self, model: LinearModel, threads: int) -> LinearEngine:
        """On a few rows, preparing the model is most of the work, so the latest few are kept."""
        for known, prepared, _ in self._recent:
            if known[:-2] == model[:-2] and all(map(_same, known[-2:], model[-2:])):
                return self.linear_engine(prepared, threads)
        prepared, size = self.prepare(model, threads), 8 * model.m * (5 * model.d + 2 * model.m)
        if size <= _KEPT_BYTES:
            recent = [(deepcopy(model), prepared, size), *self._recent][:_KEPT_MODELS]
            while sum(each[-1] for each in recent) > _KEPT_BYTES:
                recent.pop()
            self._recent = recent
        return self.linear_engine(prepared, threads)

    def engine(self, model: Graph) -> Engine:
        return self._network(_folded(model), None)

    def integer_engine(self, model: Graph) -> Engine | None:
        if model.dtype.itemsize != 4 or not self.has_integers():
            return None
        if not (chosen := chosen_layers(model := _folded(model))):
            return None
        return self.network(
            model, plan(model, None, *self.layout(4), self.find_kernel, chosen), None
        )

    def learner(self, model: Graph, gradients: Gradients = "parameters") -> Learner:
        require_backward(model, gradients)
        return self._network(model if gradients == "parameters" else _folded(model), gradients)

    def _network(self, model: Graph, gradients: Gradients) -> Learner:
        key = gradients, *self.layout(model.dtype.itemsize)
        planned = model.plans.get(key) or plan(model, *key, self.find_kernel)
        if planned.weights is None:
            model.plans[key] = planned
        return self.network(model, planned, gradients)


def _same(known: Any, given: Any) -> bool:
    return known is given if known is None or given is None else bool((known == given).all())


def _folded(model: Graph) -> Graph:
    if not any(node.op in FOLDED for node in model.nodes):
        return model
    return Graph(frozen_nodes(fold(model.nodes, model.widths, _UNDIVIDED), model.dtype))
