"""The inverse normal CDF and the deterministic normal stream, as public functions."""

from typing import Any

import numpy as np

from vaeber import backends
from vaeber.data import BackendName, Floats, checks
from vaeber.data.arrays import real_array, widen


def ndtri(p: Any, *, backend: BackendName = "auto", n_threads: int | None = None) -> Any:
    """The standard normal quantile of each p by AS 241, in float64, to 1e-15 relative.

    Like `scipy.special.ndtri`: -inf at 0, +inf at 1, NaN outside, and a scalar for a scalar.
    """
    array = widen(real_array(p, "p"))
    flat, threads = np.require(array.ravel(), requirements="A"), checks.threads(n_threads)
    return backends.select(backend).ndtri(flat, threads).reshape(array.shape)[()]


def normal_stream(
    n: int, skip: int = 0, *, backend: BackendName = "auto", n_threads: int | None = None
) -> Floats:
    """N(skip), ..., N(skip + n - 1): N(t) is AS 241 of the base-2 radical inverse of t + 1."""
    count = checks.count(n, "n", 0, checks.MAX_SKIP)
    start = checks.count(skip, "skip", 0, checks.MAX_SKIP)
    return backends.select(backend).normal_stream(start, count, checks.threads(n_threads))
