"""Element-wise functions of the networks. Each returns its value and, where named, its slope."""

import math

import numpy as np

from vaeber.data.types import Array
from vaeber.model import Dense, ScaleHead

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


def activate(layer: Dense, u: Array) -> tuple[Array, Array]:
    """The layer's activation at u, and its slope."""
    one = np.ones_like(u)
    match layer.activation:
        case "identity":
            return u, one
        case "tanh":
            return np.tanh(u), 1 - np.tanh(u) ** 2
        case "relu":
            return np.maximum(u, 0), one * (u > 0)
        case "leaky_relu":
            slope = np.where(u > 0, one, layer.alpha * one)
            return u * slope, slope
        case "elu":
            value = np.where(u > 0, u, layer.alpha * np.expm1(u))
            return value, np.where(u > 0, one, value + layer.alpha)
        case "softplus":
            return softplus(u), sigmoid(u)
        case "sigmoid":
            return sigmoid(u), sigmoid(u) * sigmoid(-u)
        case "silu":
            return u * sigmoid(u), sigmoid(u) * (1 + u * sigmoid(-u))
        case "gelu":
            cdf = np.vectorize(math.erfc, otypes=[u.dtype])(-u / math.sqrt(2)) / 2
            return u * cdf, cdf + u * np.exp(-(u * u + LOG_2PI) / 2)
        case "gelu_tanh":
            gain = math.sqrt(8 / math.pi)
            inner = gain * u * (1 + 0.044715 * u * u)
            inner_slope = gain * (1 + 3 * 0.044715 * u * u)
            return u * sigmoid(inner), sigmoid(inner) * (1 + u * sigmoid(-inner) * inner_slope)


def to_logvar(head: ScaleHead, raw: Array) -> tuple[Array, Array]:
    """The log-variance that a scale head's output stands for, and its slope."""
    low, high = head.clip
    inside = ((low <= raw) & (raw <= high)).astype(raw.dtype)
    s = np.clip(raw, low, high)
    match head.kind:
        case "logvar":
            return s, inside
        case "log_sigma":
            return 2 * s, 2 * inside
        case "softplus":
            # Below -40, log softplus(s) is s to every digit, and softplus itself soon underflows.
            floor = np.maximum(s, -40)
            logvar = 2 * np.where(s < -40, s, np.log(softplus(floor)))
            return logvar, 2 * inside * sigmoid(floor) / softplus(floor)
