"""What a family of likelihoods provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.model.frozen import Frozen, positive_array
from vaeber.model.layers import ScaleHead

Outputs: TypeAlias = Sequence[Array]
"""What the decoder gives for each cell: a location, and for a `ScaleFamily` also a logvar.

A fixed logvar is a single row."""
Product: TypeAlias = Callable[[Array, Array, Array], Array]
"""`product(a, b, c)` is a @ b.T + c."""


@dataclass(frozen=True, eq=False)
class Family(Frozen, ABC):
    """A distribution of one cell. Its methods work cell by cell, and keep their arguments' dtype.

    `log_density`, `gradient` and `fisher` are the twins of its C.
    """

    name: ClassVar[str]
    location: ClassVar[str] = "locations"
    """What the first output is called in errors."""
    support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    advice: ClassVar[str] = ""
    """Ends the error for a value outside the support."""
    discrete: ClassVar[bool] = False
    """Whether it gives probabilities of whole numbers, which no scaler's Jacobian changes."""
    constant: ClassVar[float] = 0.0
    """The part of a cell's log-density that `log_density` and the C leave out."""

    @staticmethod
    @abstractmethod
    def log_density(x: Array, outputs: Outputs) -> Array: ...

    @staticmethod
    @abstractmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        """Of the log-density, in each output."""

    @staticmethod
    @abstractmethod
    def fisher(outputs: Outputs) -> Outputs:
        """The expected square of the gradient in each output."""

    @staticmethod
    @abstractmethod
    def mean(outputs: Outputs) -> Array: ...

    @staticmethod
    @abstractmethod
    def sample(outputs: Outputs, random: Random) -> Array: ...

    @staticmethod
    @abstractmethod
    def link(mean: Array) -> Array:
        """The location that has this mean, kept finite. `--top` takes it as a cell's best fit."""

    @classmethod
    def first_bias(cls, mean: Floats, n: int) -> Array:
        """The location to start training from, for a column of n rows with this mean."""
        return cls.link(mean)

    @classmethod
    def pairwise(cls, x: Array, outputs: Outputs, product: Product) -> Array:
        """The log-density of each row of x under each row of the outputs, up to a constant.

        A family that is linear in some statistics of x can do this in one `product`.
        """
        return np.array([cls.log_density(row, outputs).sum(axis=1) for row in x])


@dataclass(frozen=True, eq=False, init=False)
class ScaleFamily(Family):
    """A family with a second output, 2 log scale, from a fixed scale or from a head."""

    scale: Floats | ScaleHead

    def __init__(self, scale: Any) -> None:
        self._set(scale=scale if isinstance(scale, ScaleHead) else positive_array(scale, "scale"))
