"""The twin of csrc/families/bernoulli.h."""

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.model.families.family import Family, Outputs, Product
from vaeber.model.functions import sigmoid, softplus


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
    def fisher(outputs: Outputs) -> Outputs:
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
