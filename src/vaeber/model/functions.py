"""Elementary functions that keep their digits."""

import math

import numpy as np

from vaeber.data import Array

LOG_2PI = math.log(2 * math.pi)
_EXCESS = np.array([1 / math.factorial(k) for k in range(9, 1, -1)])
_SHIFT = 10
_STIRLING = 1 / np.array([-122400 / 3617, 156, -360360 / 691, 1188, -1680, 1260, -360, 12])


def softplus(u: Array) -> Array:
    return np.asarray(np.maximum(u, 0) + np.log1p(np.exp(-np.abs(u))))


@np.errstate(over="ignore")
def sigmoid(u: Array) -> Array:
    grown = np.asarray(np.exp(-u))
    grown += 1
    return np.asarray(np.reciprocal(grown, out=grown))


def exp_excess(v: Array) -> Array:
    """e^v - 1 - v, from its series where the subtraction would cancel."""
    wide = v.astype(np.float64)
    excess, near = np.asarray(np.expm1(wide) - wide), np.abs(wide) < 0.02
    if len(small := wide[near]):
        excess[near] = small * small * np.polyval(_EXCESS, small)
    return excess.astype(v.dtype, copy=False)


def stirling_error(a: Array) -> tuple[Array, Array]:
    """log Gamma(a) - (a - 1/2) log a + a - log sqrt(2 pi), and its slope in log a, in float64."""
    small, low = a < _SHIFT, np.minimum(a, _SHIFT, dtype=float)
    high = np.where(small, low + _SHIFT, a)
    series = np.polyval(_STIRLING, high**-2) / high
    slope = -np.polyval(_STIRLING * np.arange(15, 0, -2), high**-2) / high * (a / high)
    # Gamma's recurrence leads from a small a to where the series serves.
    factors, log_ratio = low[..., None] + np.arange(1, _SHIFT), np.log1p(_SHIFT / low)
    moved = (
        (low + 0.5) * log_ratio
        + np.log(np.prod(high[..., None] / factors, -1, where=small[..., None]))
        - _SHIFT
    )
    moved_slope = low * (log_ratio - 0.5 / high - (1 / factors).sum(axis=-1)) - 0.5
    return series + small * moved, slope + small * moved_slope


def log_sum_exp(terms: Array, axis: int = -1) -> Array:
    return np.asarray(np.logaddexp.reduce(terms, axis=axis))


def dot(left: Array, right: Array) -> Array:
    """Inner products over the last axis."""
    return np.asarray(np.einsum("...i,...i->...", left, right))


def whitened(offsets: Array, factor: Array) -> Array:
    """offsets @ inverse(factor), for lower triangular factors. A singular one raises no error."""
    solved = offsets.astype(np.float64, "C")
    for j in reversed(range(factor.shape[-1])):
        solved[..., j] /= factor[..., j, j, None]
        solved[..., :j] -= solved[..., j, None] * factor[..., j, None, :j]
    return solved
