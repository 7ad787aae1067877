"""Type aliases shared by the whole package."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]

BackendName: TypeAlias = Literal["auto", "native", "python"]
NanPolicy: TypeAlias = Literal["raise", "propagate", "omit"]
Noise: TypeAlias = Literal["sobol", "random"]
Stream: TypeAlias = Literal["sobol", "interleaved"]
