"""The twin of csrc/families/gaussian.h."""

import numpy as np

from vaeber.data import Array, Random
from vaeber.model.families.family import Outputs, Product, ScaleFamily
from vaeber.model.functions import LOG_2PI


class Gaussian(ScaleFamily):
    """The decoder's last layer gives the mean.

    `scale` is a fixed standard deviation, one for each feature, or a head on the decoder's last
    hidden layer. Under a scaler it is in scaled units.
    """

    name, constant = "gaussian", -LOG_2PI / 2

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        mean, logvar = outputs
        return np.asarray(-(logvar + ((x - mean) * np.exp(-logvar / 2)) ** 2) / 2)

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        inverse_sigma = np.exp(-outputs[1] / 2)
        standard = (x - outputs[0]) * inverse_sigma
        return [standard * inverse_sigma, (standard**2 - 1) / 2]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        return [np.exp(-outputs[1]), np.full_like(outputs[1], 0.5)]

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        eps = random.standard_normal(outputs[0].shape, outputs[0].dtype)
        return np.asarray(outputs[0] + np.exp(outputs[1] / 2) * eps)

    @classmethod
    def pairwise(cls, x: Array, outputs: Outputs, product: Product) -> Array:
        mean, logvar = np.broadcast_arrays(*outputs)
        # In float64, because the terms of the expanded square nearly cancel.
        wide, precision = x.astype(np.float64), np.exp(-logvar.astype(np.float64))
        slopes = np.hstack([mean * precision, -precision / 2])
        offset = -(logvar + mean * precision * mean).sum(axis=1) / 2
        return product(np.hstack([wide, wide**2]), slopes, offset)
