"""Checks of arguments, rows from any container or file, and the types that all folders share."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
Names: TypeAlias = Sequence[str] | None
Random: TypeAlias = "np.random.Generator"  # as text, because importing numpy.random is slow

BackendName: TypeAlias = Literal["auto", "native", "python"]
NanPolicy: TypeAlias = Literal["raise", "propagate", "omit", "marginalize"]
Noise: TypeAlias = Literal["sobol", "random"]
Stream: TypeAlias = Literal["sobol", "interleaved"]
