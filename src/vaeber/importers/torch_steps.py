"""Translates one PyTorch call into nodes. Each translator takes the arguments after the input."""

import math
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.paths import affine, batch_norm, dense, weight_array
from vaeber.model.ops import Node

_PLAIN = ("tanh", "relu", "sigmoid", "silu", "exp", "sqrt")
DROPOUTS = ("dropout", "dropout1d", "alpha_dropout", "feature_alpha_dropout")


class UnsupportedError(Exception):
    """A call that no node describes. The text, if any, follows the call's name in a message."""


def per_column(value: Any, shape: tuple[int, ...]) -> Array:
    """A constant that is broadcast over rows of this shape, as one number or one per column."""
    array = weight_array(value, "a constant in the module").astype(np.float64)
    if array.size == 1:
        return array.reshape(())
    rows = np.broadcast_to(array, shape).reshape(shape[0], -1)
    if (rows != rows[0]).any():
        raise UnsupportedError("with a value that differs between rows")
    return np.asarray(rows[0])


class Call:
    """A call named `label` on rows of `shape`."""

    def __init__(self, label: str, shape: tuple[int, ...]) -> None:
        self.label, self.shape = label, shape

    def steps(self, function: str, *args: Any, **options: Any) -> list[Node]:
        options.pop("inplace", None)
        if function in _PLAIN:
            return [Node(self.label, function)]
        method = "_dropout" if function in DROPOUTS else f"_{function}"
        translate: Callable[..., list[Node]] | None = getattr(self, method, None)
        if translate is None:
            raise UnsupportedError
        try:
            return translate(*args, **options)
        except TypeError:
            raise UnsupportedError("with these arguments") from None

    def _linear(self, weight: Any, bias: Any = None) -> list[Node]:
        matrix = weight_array(weight, self.label).T
        if matrix.ndim != 2 or len(matrix) != math.prod(self.shape[1:]):
            raise UnsupportedError("on a part of each row")
        return [dense(self.label, matrix, None if bias is None else weight_array(bias, self.label))]

    def _matmul(self, other: Any) -> list[Node]:
        return self._linear(other.t())

    def _batch_norm(
        self,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> list[Node]:
        mean, variance = (weight_array(part, self.label) for part in (running_mean, running_var))
        gain, shift = (None if p is None else weight_array(p, self.label) for p in (weight, bias))
        norm = batch_norm(self.label, mean, variance, gain, shift, eps)
        pixels = math.prod(self.shape[2:])
        return [affine(self.label, *(vector.repeat(pixels) for vector in norm.tensors.values()))]

    def _dropout(self, p: float = 0.5, training: bool = True) -> list[Node]:
        if training and p:
            raise UnsupportedError("that stays on in eval mode")
        return []

    def _leaky_relu(self, negative_slope: float = 0.01) -> list[Node]:
        return [Node(self.label, "leaky_relu", (), {"alpha": float(negative_slope)})]

    def _elu(self, alpha: float = 1.0) -> list[Node]:
        return [Node(self.label, "elu", (), {"alpha": float(alpha)})]

    def _gelu(self, approximate: str = "none") -> list[Node]:
        return [Node(self.label, "gelu_tanh" if approximate == "tanh" else "gelu")]

    def _softplus(self, beta: float = 1.0, threshold: float = 20.0) -> list[Node]:
        if beta != 1 or threshold < 20:
            raise UnsupportedError("with a beta or a threshold of its own")
        return [Node(self.label, "softplus")]

    def _pow(self, exponent: Any) -> list[Node]:
        if not isinstance(exponent, float) or exponent != 0.5:
            raise UnsupportedError
        return [Node(self.label, "sqrt")]

    def _clamp(self, min: Any = None, max: Any = None) -> list[Node]:
        if any(np.ndim(end) for end in (min, max)):
            raise UnsupportedError("with limits that differ between columns")
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        return [Node(self.label, "clip", (), {"low": float(low), "high": float(high)})]

    _clip = _clamp_min = _clamp

    def _clamp_max(self, max: Any) -> list[Node]:
        return self._clamp(None, max)

    def _hardtanh(self, min_val: float = -1.0, max_val: float = 1.0) -> list[Node]:
        return self._clamp(min_val, max_val)

    def _neg(self) -> list[Node]:
        return [affine(self.label, -1.0, 0.0)]

    def with_constant(self, gain_and_shift: Callable[[Array], Any], other: Any) -> list[Node]:
        return [affine(self.label, *gain_and_shift(per_column(other, self.shape)))]

    _mul = partialmethod(with_constant, lambda c: (c, 0.0))
    _div = partialmethod(with_constant, lambda c: (1 / c, 0.0))
    _add = partialmethod(with_constant, lambda c: (1.0, c))
    _sub = partialmethod(with_constant, lambda c: (1.0, -c))
    _rsub = partialmethod(with_constant, lambda c: (-1.0, c))
