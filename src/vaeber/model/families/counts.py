"""The twins of csrc/families/poisson.h and multinomial.h, which have the formulas."""

import math
from abc import ABC
from typing import ClassVar

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.model.families.family import Family, Location, Outputs
from vaeber.model.functions import LOG_2PI, exp_excess, stirling_error

_MOST_RATE = 1e18  # that NumPy draws from


class CountFamily(Family, ABC):
    """The decoder's last layer gives the log of the mean."""

    location: ClassVar[Location] = "log means"
    support, discrete, whole = (0, math.inf), True, True

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        return np.asarray(np.exp(outputs[0]))

    @staticmethod
    def link(mean: Array) -> Array:
        return np.asarray(np.log(np.maximum(mean, 1e-300, dtype=float)))

    @classmethod
    def first_bias(cls, mean: Floats, n: int) -> Array:
        return np.log(mean + 1 / n)


class Poisson(CountFamily):
    """The decoder's last layer gives the log of the rate."""

    name = "poisson"

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        v = outputs[0] - np.log(np.maximum(x, 1), dtype=float)
        return np.asarray(peak(x) - np.where(x > 0, np.maximum(x, 1) * exp_excess(v), np.exp(v)))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        return [x - np.exp(outputs[0], dtype=float)]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        return [np.exp(outputs[0])]

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        return draw_counts(np.exp(outputs[0], dtype=float), random)


class Multinomial(CountFamily):
    """Its columns share out their own total. The decoder's last layer gives their logits."""

    name, location, takes_total = "multinomial", "log-probabilities", True

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        total = np.maximum(x.sum(axis=-1, keepdims=True, dtype=float), 1)
        return np.asarray(Poisson.log_density(x, _rates(x, outputs)) - x / total * peak(total))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        return Poisson.gradient(x, _rates(x, outputs))

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        return Poisson.fisher(x, _rates(x, outputs))

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        return np.asarray(np.exp(outputs[0]) * outputs[1])

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        chances = np.exp(outputs[0], dtype=float)
        chances /= chances.sum(axis=1, keepdims=True)
        return np.asarray(random.multinomial(outputs[1][:, 0].astype(np.int64), chances), float)

    @staticmethod
    def link(mean: Array) -> Array:
        return CountFamily.link(mean / np.maximum(mean.sum(axis=-1, keepdims=True), 1e-300))


def peak(x: Array) -> Floats:
    """The log-probability of a count under a Poisson with that very rate."""
    count = np.maximum(x, 1, dtype=float)
    return np.where(x > 0, -stirling_error(count)[0] - (np.log(count) + LOG_2PI) / 2, 0)


def draw_counts(rates: Floats, random: Random) -> Floats:
    return np.where(rates < _MOST_RATE, random.poisson(np.fmin(rates, _MOST_RATE)), rates)


@np.errstate(divide="ignore")
def _rates(x: Array, outputs: Outputs) -> Outputs:
    return [outputs[0] + np.log(x.sum(axis=-1, keepdims=True, dtype=float))]
