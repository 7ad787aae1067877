"""The pieces from which a plain model is written by hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from vaeber.data import Array, Floats, checks
from vaeber.model.frozen import Frozen, frozen_array, positive_array, require_type
from vaeber.model.ops import elementwise

ScaleKind: TypeAlias = Literal["logvar", "log_sigma", "softplus", "sigma"]

ACTIVATIONS = ("identity", *elementwise.ACTIVATIONS)
SCALE_KINDS: tuple[ScaleKind, ...] = get_args(ScaleKind)
NO_CLIP = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Dense(Frozen):
    """activation(inputs @ weight + bias), with `weight` of shape inputs x outputs.

    `alpha` is the negative slope of "leaky_relu", which must be stated, or the alpha of "elu"
    (default 1). "gelu" is exact, and "gelu_tanh" is its tanh approximation.
    """

    weight: Array
    bias: Array
    activation: str
    alpha: float

    def __init__(
        self, weight: Any, bias: Any = None, activation: str = "identity", alpha: Any = None
    ) -> None:
        weight = frozen_array(weight, "weight")
        if weight.ndim != 2 or not weight.shape[1]:
            raise ValueError(f"weight must be inputs x outputs, got shape {weight.shape}")
        outputs = weight.shape[1]
        bias = frozen_array(np.zeros(outputs) if bias is None else bias, "bias", weight.dtype)
        if bias.shape != (outputs,):
            raise ValueError(f"bias must have shape ({outputs},), got {bias.shape}")
        checks.choice(activation, "activation", ACTIVATIONS)
        if alpha is None and activation == "leaky_relu":
            raise ValueError("leaky_relu needs its negative slope, alpha")
        alpha = 1.0 if alpha is None else checks.non_negative(alpha, "alpha")
        self._set(weight=weight, bias=bias, activation=activation, alpha=alpha)

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[0])

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[1])

    def __repr__(self) -> str:
        return f"Dense({self.inputs} -> {self.outputs}, {self.activation})"


@dataclass(frozen=True, eq=False)
class ScaleHead(Frozen):
    """A layer whose output, limited to `clip`, is logvar, log sigma, sigma before a softplus, or
    sigma itself, of either sign. `floor` is added to sigma, or for "logvar" to the variance.

    A layer with no inputs (weight of shape 0 x outputs) is a learned scale per feature. Under a
    `clip` that is open above, each output may have its own lower end.
    """

    layer: Dense
    kind: ScaleKind
    clip: tuple[Any, float] = NO_CLIP
    floor: float = 0.0

    def __post_init__(self) -> None:
        require_type(self.layer, "a scale head's layer", Dense)
        checks.choice(self.kind, "kind", SCALE_KINDS)
        ends: list[Any] = list(self.clip) if np.iterable(self.clip) else []
        if len(ends) == 2 and np.ndim(ends[0]) and ends[1] == math.inf:
            ends[0] = frozen_array(ends[0], "clip", np.float64)
        else:
            ends = [checks.real(end, "clip") for end in ends]
        if len(ends) != 2 or not np.all(ends[0] < ends[1]):
            raise ValueError(f"clip must be (low, high) with low < high, got {self.clip}")
        self._set(clip=tuple(ends), floor=checks.non_negative(self.floor, "floor"))


@dataclass(frozen=True, eq=False)
class Encoder(Frozen):
    """q(z | x): hidden layers, none included, and two heads on the last of them."""

    hidden: Sequence[Dense]
    mean: Dense
    scale: ScaleHead

    def __post_init__(self) -> None:
        self._set(hidden=as_layers(self.hidden, "the encoder's hidden layers"))
        require_type(self.mean, "the encoder's mean", Dense)
        require_type(self.scale, "the encoder's scale", ScaleHead)


@dataclass(frozen=True, eq=False, init=False)
class Scaler(Frozen):
    """The networks see and model (x - shift) / scale; each is one number or one per feature."""

    shift: Floats
    scale: Floats

    def __init__(self, shift: Any = 0.0, scale: Any = 1.0) -> None:
        shift = frozen_array(shift, "scaler shift", np.float64)
        self._set(shift=shift, scale=positive_array(scale, "scaler scale"))

    def apply(self, x: Array) -> Floats:
        return np.asarray((x - self.shift) / self.scale)

    def invert(self, scaled: Array) -> Floats:
        return np.asarray(scaled * self.scale + self.shift)


def as_layers(layers: Sequence[Dense], name: str) -> tuple[Dense, ...]:
    require_type(layers, name, list, tuple)
    for layer in layers:
        require_type(layer, f"each of {name}", Dense)
    return tuple(layers)
