"""Element-wise ops, the twins of csrc/ops/elementwise.h.

Each gives its value and its slope at u. Its other arguments are its attributes.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from vaeber.data import Array
from vaeber.model.functions import LOG_2PI, sigmoid, softplus

Dual: TypeAlias = tuple[Array, Array]


def _leaky_relu(u: Array, alpha: float) -> Dual:
    slope = np.where(u > 0, 1, alpha).astype(u.dtype)
    return u * slope, slope


def _elu(u: Array, alpha: float) -> Dual:
    value = np.where(u > 0, u, alpha * np.expm1(u))
    return value, np.where(u > 0, 1, value + alpha)


def _gelu(u: Array) -> Dual:
    cdf = np.vectorize(math.erfc, otypes=[u.dtype])(-u / math.sqrt(2)) / 2
    return u * cdf, cdf + u * np.exp(-(u * u + LOG_2PI) / 2)


def _gelu_tanh(u: Array) -> Dual:
    gain = math.sqrt(8 / math.pi)
    inner, inner_slope = gain * u * (1 + 0.044715 * u * u), gain * (1 + 3 * 0.044715 * u * u)
    return u * sigmoid(inner), sigmoid(inner) * (1 + u * sigmoid(-inner) * inner_slope)


def _softplus_to_logvar(u: Array) -> Dual:
    """Below -40, log softplus(u) is u to every digit, and softplus itself soon underflows."""
    floor = np.maximum(u, -40)
    return 2 * np.where(u < -40, u, np.log(softplus(floor))), 2 * sigmoid(floor) / softplus(floor)


ACTIVATIONS: dict[str, Callable[..., Dual]] = {
    "tanh": lambda u: (np.tanh(u), 1 - np.tanh(u) ** 2),
    "relu": lambda u: (np.maximum(u, 0), u > 0),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "softplus": lambda u: (softplus(u), sigmoid(u)),
    "sigmoid": lambda u: (sigmoid(u), sigmoid(u) * sigmoid(-u)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda u: (u * sigmoid(u), sigmoid(u) * (1 + u * sigmoid(-u))),
}
"""Those that a `Dense` layer can name. They have no attribute but `alpha`."""

ELEMENTWISE: dict[str, Callable[..., Dual]] = ACTIVATIONS | {
    "exp": lambda u: (np.exp(u), np.exp(u)),
    "log": lambda u: (np.log(u), 1 / u),
    "log1p": lambda u: (np.log1p(u), 1 / (1 + u)),
    "sqrt": lambda u: (np.sqrt(u), 0.5 / np.sqrt(u)),
    "square": lambda u: (u * u, 2 * u),
    "reciprocal": lambda u: (1 / u, -1 / (u * u)),
    "abs": lambda u: (np.abs(u), np.where(u < 0, -1, 1).astype(u.dtype)),
    "is_zero": lambda u: ((u == 0).astype(u.dtype), np.zeros_like(u)),
    "clip": lambda u, low, high: (np.clip(u, low, high), (low <= u) & (u <= high)),
    "log_sigma_to_logvar": lambda u: (2 * u, np.full_like(u, 2)),
    "sigma_to_logvar": lambda u: (2 * np.log(np.abs(u)), 2 / u),
    "softplus_to_logvar": _softplus_to_logvar,
}
