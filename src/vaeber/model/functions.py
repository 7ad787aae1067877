"""Elementary functions that keep their digits."""

import math

import numpy as np

from vaeber.data import Array

LOG_2PI = math.log(2 * math.pi)


def softplus(u: Array) -> Array:
    return np.asarray(np.maximum(u, 0) + np.log1p(np.exp(-np.abs(u))))


def sigmoid(u: Array) -> Array:
    small = np.exp(-np.abs(u))
    return np.asarray(np.where(u < 0, small, 1) / (1 + small))


def exp_excess(v: Array) -> Array:
    """e^v - 1 - v, from its series where the subtraction would cancel."""
    wide = v.astype(np.float64)
    series = wide * wide * np.polyval([1 / math.factorial(k) for k in range(9, 1, -1)], wide)
    return np.where(np.abs(wide) < 0.02, series, np.expm1(wide) - wide).astype(v.dtype)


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
