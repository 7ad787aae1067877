"""The twins of csrc/families/bernoulli.h and continuous_bernoulli.h."""

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.model.families.family import Family, Outputs, Product
from vaeber.model.functions import exp_excess, sigmoid, softplus


class Bernoulli(Family):
    """The decoder's last layer gives logits."""

    name, location, support, discrete = "bernoulli", "logits", (0, 1), True
    advice = "; scale pixels first, as in x / 255, or read them with `scale=255`"

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        return np.asarray(-x * softplus(-outputs[0]) - (1 - x) * softplus(outputs[0]))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        return [x - sigmoid(outputs[0])]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        return [sigmoid(outputs[0]) * sigmoid(-outputs[0])]

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        return sigmoid(outputs[0])

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        chance = sigmoid(outputs[0])
        return np.asarray(random.random(chance.shape, chance.dtype) < chance, chance.dtype)

    @staticmethod
    @np.errstate(divide="ignore")
    def link(mean: Array) -> Array:
        return np.asarray(np.log(mean / (1 - mean)).clip(-700, 700))

    @classmethod
    def first_bias(cls, mean: Floats, n: int) -> Array:
        return cls.link((n * np.clip(mean, 0, 1) + 1) / (n + 2))  # Laplace's rule of succession

    @classmethod
    def pairwise(cls, x: Array, outputs: Outputs, product: Product) -> Array:
        return product(x, outputs[0], -softplus(outputs[0]).sum(axis=1))


class ContinuousBernoulli(Family):
    """A density on [0, 1] in proportion to e^(x logit). The decoder's last layer gives logits."""

    name, location, support, advice = "continuous_bernoulli", "logits", (0, 1), Bernoulli.advice

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        logit, (size, rise) = outputs[0].astype(float), _size_and_rise(outputs[0])
        return np.asarray(x * logit - np.maximum(logit, 0) + np.log(size / rise))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        return [x - ContinuousBernoulli.mean(outputs)]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        size, rise = _size_and_rise(outputs[0])
        return [np.where(size < 0.25, (1 - size**2 / 20) / 12, size**-2 - (1 - rise) / rise**2)]

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        size, rise = _size_and_rise(outputs[0])
        upper = exp_excess(-size) / (size * rise)
        return np.where(outputs[0] < 0, 1 - upper, upper)

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        size, rise = _size_and_rise(outputs[0])
        from_end = -np.log1p(-rise * random.random(size.shape)) / size
        return np.where(outputs[0] < 0, from_end, 1 - from_end)

    @staticmethod
    def link(mean: Array) -> Array:
        """By Newton's method, from a guess that is right at both ends."""
        mean = np.clip(mean, 1e-3, 1 - 1e-3, dtype=float)
        logit = 1 / (1 - mean) - 1 / mean
        for _ in range(6):
            gap = ContinuousBernoulli.gradient(mean, [logit])[0]
            logit += gap / ContinuousBernoulli.fisher(mean, [logit])[0]
        return np.asarray(logit)


def _size_and_rise(logit: Array) -> tuple[Floats, Floats]:
    size = np.maximum(np.abs(logit), 2.0**-60, dtype=float)
    return size, -np.expm1(-size)
