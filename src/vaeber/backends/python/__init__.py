"""The Python backend: NumPy only, and written to be read as the specification of the C core."""

from typing import Any, Literal

import numpy as np

from vaeber.backends.protocol import LinearModel
from vaeber.backends.python import normal
from vaeber.backends.python.engine import PythonEngine
from vaeber.backends.python.learner import PythonLearner
from vaeber.backends.python.linear import LiteralEngine
from vaeber.data import Floats
from vaeber.model.graph import Graph


class PythonBackend:
    """Ignores thread counts."""

    name: Literal["native", "python"] = "python"

    def describe(self) -> dict[str, Any]:
        sets = {"instruction_set": None, "instruction_sets": list[str]()}
        return sets | {"integer_tile": False, "openmp": False, "threads": 1}

    def ndtri(self, p: Floats, threads: int) -> Floats:
        return normal.ndtri(p)

    def normal_stream(self, start: int, count: int, threads: int) -> Floats:
        return normal.stream(start + np.arange(count))

    def linear(self, model: LinearModel, threads: int) -> LiteralEngine:
        return LiteralEngine(model)

    def integer_engine(self, model: Graph) -> None:
        return None

    engine, learner = staticmethod(PythonEngine), staticmethod(PythonLearner)
