"""The twin of csrc/families/categorical.h."""

from dataclasses import dataclass

import numpy as np

from vaeber.data import Array, Floats, Random, checks
from vaeber.model.families.family import Family, Outputs
from vaeber.model.ops import MAX_CLASSES


@dataclass(frozen=True, eq=False)
class Categorical(Family):
    """Each column holds a class from 0 up, and the decoder gives `classes` logits for it.

    The methods take their log-probabilities as rows x columns x classes.
    """

    name, location, discrete, whole = "categorical", "log-probabilities", True, True
    support = (0, MAX_CLASSES - 1)
    classes: int

    def __post_init__(self) -> None:
        self._set(classes=checks.count(self.classes, "classes", 1, MAX_CLASSES))

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        return np.asarray(np.where(_seen(x, outputs), outputs[0], 0).sum(axis=-1))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        return [_seen(x, outputs).astype(outputs[0].dtype)]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        return [np.exp(outputs[0])]

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        """Classes have no mean, so this is the likeliest one."""
        return np.where(np.isnan(outputs[0][..., 0]), np.nan, outputs[0].argmax(axis=-1))

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        return Categorical.mean([outputs[0] + random.gumbel(size=outputs[0].shape)])

    @classmethod
    def best_log_density(cls, x: Array, outputs: Outputs) -> Array:
        return np.zeros_like(x)

    @classmethod
    def first_bias(cls, mean: Floats, n: int) -> Array:
        """From the share of each class."""
        return np.log(mean + 1 / n)


def _seen(x: Array, outputs: Outputs) -> Array:
    return np.asarray(x[..., None] == np.arange(outputs[0].shape[-1]))
