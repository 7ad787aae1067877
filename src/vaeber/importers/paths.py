"""A path is a list of nodes, each of which reads the one before. Their names are for errors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from vaeber.data import Array
from vaeber.model.frozen import frozen_array
from vaeber.model.ops import Node

Path: TypeAlias = Sequence[Node]


def weight_array(value: Any, name: str) -> Array:
    """A finite float32 or float64 copy of a tensor from any library, on any device."""
    if hasattr(value, "cpu"):
        value = value.cpu()
    elif str(getattr(value, "dtype", "")) == "bfloat16":
        value = np.asarray(value, np.float32)
    return frozen_array(value, name)


def dense(name: str, weight: Array, bias: Array | None) -> Node:
    bias = np.zeros(weight.shape[1]) if bias is None else bias
    return Node(name, "dense", tensors={"weight": weight, "bias": bias})


def constant(name: str, values: Array) -> Node:
    """A layer that ignores its input: a learned scale, the same for all rows."""
    if values.squeeze().ndim > 1:
        raise ValueError(f"{name} must be one number or a vector, got shape {values.shape}")
    return dense(name, np.zeros((0, values.size)), values.ravel())


def affine(name: str, gain: Any, shift: Any) -> Node:
    return Node(name, "affine", tensors={"gain": np.asarray(gain), "shift": np.asarray(shift)})


def batch_norm(
    name: str, mean: Array, variance: Array, gain: Array | None, shift: Array | None, epsilon: float
) -> Node:
    """Batch-norm at evaluation time."""
    shapes = [part.shape for part in (mean, variance, gain, shift) if part is not None]
    if mean.ndim != 1 or len(set(shapes)) > 1:
        raise ValueError(f"{name} must hold vectors of one length, got shapes {shapes}")
    squares = variance.astype(np.float64) + epsilon
    if (squares <= 0).any():
        raise ValueError(f"the variance of {name} plus epsilon must be positive")
    slope = (1.0 if gain is None else gain) / np.sqrt(squares)
    return affine(name, slope, (0.0 if shift is None else shift) - mean * slope)
