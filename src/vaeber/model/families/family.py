"""What a family of likelihoods provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.model.frozen import Frozen, positive_array
from vaeber.model.layers import Dense, ScaleHead

Outputs: TypeAlias = Sequence[Array]
"""What the decoder gives for each cell: a location, and then the family's `extras`.

A fixed one is a single row."""
Location: TypeAlias = Literal["means", "logits", "log means", "log-probabilities"]
Product: TypeAlias = Callable[[Array, Array, Array], Array]
"""`product(a, b, c)` is a @ b.T + c."""

LOG_SHAPE_LIMIT = 80  # past it a shape is infinite to every digit, or the density is a power of it


@dataclass(frozen=True, eq=False)
class Family(Frozen, ABC):
    """A distribution of one cell. Its methods work cell by cell.

    `log_density`, `gradient` and `fisher` are the twins of its C. An instance holds its `extras`,
    each as fixed values, or as a head on the decoder's last hidden layer.
    """

    name: ClassVar[str]
    location: ClassVar[Location] = "means"
    """What the first output holds. Log-probabilities come from a log-softmax of the decoder's."""
    extras: ClassVar[tuple[str, ...]] = ()
    """The names of the other outputs. `as_output` says what they hold."""
    support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    advice: ClassVar[str] = ""
    """Ends the error for a value outside the support."""
    discrete: ClassVar[bool] = False
    """Whether it gives probabilities of whole numbers, which no scaler's Jacobian changes."""
    whole: ClassVar[bool] = False
    """Whether a fraction is outside the support."""
    takes_total: ClassVar[bool] = False
    """Whether its cells share a total, which `mean` and `sample` get as a last output."""
    constant: ClassVar[float] = 0.0
    """The part of a cell's log-density that `log_density` and the C leave out."""

    def __post_init__(self) -> None:
        for key in self.extras:
            if not isinstance(value := getattr(self, key), ScaleHead if key == "scale" else Dense):
                as_output(key, value)
                self._set(**{key: positive_array(value, key)})

    @staticmethod
    @abstractmethod
    def log_density(x: Array, outputs: Outputs) -> Array: ...

    @staticmethod
    @abstractmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        """Of the log-density, in each output."""

    @staticmethod
    @abstractmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        """The expected square of the gradient in each output, for cells with the total of x."""

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        return outputs[0]

    @staticmethod
    @abstractmethod
    def sample(outputs: Outputs, random: Random) -> Array: ...

    @staticmethod
    def link(mean: Array) -> Array:
        """The location that has this mean, kept finite."""
        return mean

    @classmethod
    def best_log_density(cls, x: Array, outputs: Outputs) -> Array:
        """Under a location that predicts x exactly. `--top` measures a cell's loss from it."""
        return cls.log_density(x, [cls.link(x), *outputs[1:]])

    @classmethod
    def first_bias(cls, mean: Floats, n: int) -> Array:
        """The location to start training from, for a column of n rows with this mean."""
        return cls.link(mean)

    @classmethod
    def pairwise(cls, x: Array, outputs: Outputs, product: Product) -> Array:
        """The log-density of each row of x under each row of the outputs, up to a constant.

        A family that is linear in some statistics of x can do this in one `product`.
        """
        return np.array([cls.log_density(row[None], outputs).sum(axis=1) for row in x])


@dataclass(frozen=True, eq=False)
class ScaleFamily(Family):
    """A family whose second output is 2 log scale."""

    extras: ClassVar[tuple[str, ...]] = ("scale",)
    scale: Any


def as_output(key: str, fixed: Any) -> Floats:
    """What a head would give for these values of one of the `extras`."""
    values = positive_array(fixed, key)
    if key == "inflation" and (values >= 1).any():
        raise ValueError(f"inflation is a probability below 1, got {values.max()}")
    odds = values / (1 - values) if key == "inflation" else values
    return np.asarray(np.log(odds) * (2 if key == "scale" else 1))
