"""The operations that an imported network may apply, and how they fold into dense layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vaeber.data.types import Array
from vaeber.model.frozen import frozen_array

NO_CLIP = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Linear:
    """inputs @ weight + bias. `fold` fills the other fields from the steps that follow."""

    name: str
    weight: Array
    bias: Array
    activation: Any = "identity"
    alpha: float | None = None
    clip: tuple[float, float] = NO_CLIP


class Affine(NamedTuple):
    """inputs * gain + shift, each one number or one per column."""

    name: str
    gain: Array
    shift: Array


class Apply(NamedTuple):
    """An activation; or "exp" or "sqrt", which only the end of a scale's path can hold."""

    name: str
    function: str
    alpha: float | None = None


class Clip(NamedTuple):
    name: str
    low: float
    high: float


class Select(NamedTuple):
    name: str
    columns: slice | Array


Step: TypeAlias = Linear | Affine | Apply | Clip | Select
Path: TypeAlias = Sequence[Step]


def weight_array(value: Any, name: str) -> Array:
    """A finite float32 or float64 copy of a tensor from any library, on any device."""
    if hasattr(value, "cpu"):
        value = value.cpu()
    elif str(getattr(value, "dtype", "")) == "bfloat16":
        value = np.asarray(value, np.float32)
    return frozen_array(value, name)


def batch_norm(
    name: str, mean: Array, variance: Array, gain: Array | None, shift: Array | None, epsilon: float
) -> Affine:
    """Batch-norm at evaluation time."""
    shapes = [part.shape for part in (mean, variance, gain, shift) if part is not None]
    if mean.ndim != 1 or len(set(shapes)) > 1:
        raise ValueError(f"{name} must hold vectors of one length, got shapes {shapes}")
    squares = variance.astype(np.float64) + epsilon
    if (squares <= 0).any():
        raise ValueError(f"the variance of {name} plus epsilon must be positive")
    slope = (1.0 if gain is None else gain) / np.sqrt(squares)
    return Affine(name, slope, (0.0 if shift is None else shift) - mean * slope)


@np.errstate(over="ignore", invalid="ignore")
def fold(path: Path) -> list[Linear]:
    """Layers that compute the same as the steps.

    An affine map joins the layer before it, or across an activation the layer after it.
    """
    layers: list[Linear] = []
    waiting: list[Affine] = []
    for step in path:
        last = layers[-1] if layers else None
        is_linear = last is not None and last.activation == "identity"
        if isinstance(step, Linear):
            layers.append(_after(last, waiting, step))
            waiting = []
        elif isinstance(step, Affine):
            if last is not None and is_linear:
                layers[-1] = _then_affine(last, step)
            else:
                waiting.append(step)
        elif last is None or waiting or (isinstance(step, Apply) and not is_linear):
            raise ValueError(f"{step.name} must follow a dense layer, or a batch-norm of one")
        else:
            layers[-1] = _then(last, step)
    if waiting:
        raise ValueError(f"{waiting[0].name} has no dense layer after it to be folded into")
    return layers


def _require_width(step: Affine, width: int, layer: Linear) -> None:
    for vector in (step.gain, step.shift):
        if vector.shape not in ((), (width,)):
            raise ValueError(f"{step.name} has {len(vector)} columns, but {layer.name} has {width}")


def _after(last: Linear | None, waiting: list[Affine], layer: Linear) -> Linear:
    inputs = len(layer.weight)
    if last is not None and len(last.bias) != inputs:
        raise ValueError(
            f"{layer.name} takes {inputs} inputs, but {last.name} gives {len(last.bias)}; "
            "check the order of the layers and their layout"
        )
    for step in reversed(waiting):
        _require_width(step, inputs, layer)
        bias = layer.bias + np.broadcast_to(step.shift, inputs) @ layer.weight
        layer = replace(layer, weight=step.gain.reshape(-1, 1) * layer.weight, bias=bias)
    return layer


def _then_affine(layer: Linear, step: Affine) -> Linear:
    _require_width(step, len(layer.bias), layer)
    if layer.clip != NO_CLIP:
        if step.gain.ndim or step.shift.ndim or not step.gain:
            raise ValueError(f"{step.name} cannot follow a clip")
        low, high = sorted(float(end * step.gain + step.shift) for end in layer.clip)
        layer = replace(layer, clip=(low, high))
    return replace(layer, weight=layer.weight * step.gain, bias=layer.bias * step.gain + step.shift)


def _then(layer: Linear, step: Apply | Clip | Select) -> Linear:
    if isinstance(step, Select):
        weight, bias = layer.weight[:, step.columns], layer.bias[step.columns]
        if not len(bias):
            raise ValueError(f"{step.name} selects none of the {len(layer.bias)} outputs")
        return replace(layer, name=step.name, weight=weight, bias=bias)
    if layer.clip != NO_CLIP:
        raise ValueError(f"{step.name} cannot follow a clip")
    if isinstance(step, Clip):
        return replace(layer, clip=(step.low, step.high))
    if step.function in ("exp", "sqrt"):
        raise ValueError(f"{step.name} is supported only where it makes a standard deviation")
    return replace(layer, activation=step.function, alpha=step.alpha)
