"""Random numbers that belong to a row, for the families to draw cells with."""

import itertools
from typing import Any

import numpy as np

from vaeber.backends.keys import derive
from vaeber.data import Array, Floats

_GAMMA_TRIES = 4  # each fails at most one time in twenty
_NORMAL_RATE = 64  # from here on, a skewed normal is within 0.001 of a Poisson's distribution


class KeyedRandom:
    """Some methods of NumPy's `Generator`. The first axis of every shape runs over the keys."""

    def __init__(self, keys: Array) -> None:
        self._keys, self._calls = keys, itertools.count()

    def random(self, size: Any, dtype: Any = None) -> Floats:
        cells = np.arange(np.prod(size[1:], dtype=int))
        words = derive(derive(self._keys, next(self._calls))[:, None], cells)
        return np.asarray(((words >> 12) + 0.5).reshape(size) * 2.0**-52)

    def standard_normal(self, size: Any, dtype: Any = None) -> Floats:
        radius = np.sqrt(-2 * np.log(self.random(size)))
        return np.asarray(radius * np.cos(2 * np.pi * self.random(size)))

    def gumbel(self, size: Any) -> Floats:
        return -np.log(-np.log(self.random(size)))

    def laplace(self, centre: Array, scale: Array) -> Floats:
        ratio = self.random(centre.shape) / self.random(centre.shape)
        return np.asarray(centre + scale * np.log(ratio))

    def standard_t(self, df: Array, size: Any) -> Floats:
        return self.standard_normal(size) / np.sqrt(2 * self.standard_gamma(df / 2, size) / df)

    @np.errstate(all="ignore")
    def standard_gamma(self, shape: Array, size: Any) -> Floats:
        """Marsaglia and Tsang (2000), for shape + 1, and then brought down by one."""
        d, drawn = shape + 2 / 3, np.ones(size)
        for _ in range(_GAMMA_TRIES):
            normal = self.standard_normal(size)
            v = (1 + normal / np.sqrt(9 * d)) ** 3
            accepted = np.log(self.random(size)) < normal**2 / 2 + d * (1 - v + np.log(v))
            drawn = np.where(accepted, v, drawn)
        return np.asarray(d * drawn * self.random(size) ** (1 / shape))

    def poisson(self, rates: Array) -> Floats:
        normal, left = self.standard_normal(rates.shape), self.random(rates.shape)
        counts = np.rint(rates + np.sqrt(rates) * normal + (normal**2 - 1) / 6).clip(0)
        small = np.flatnonzero(rates < _NORMAL_RATE)
        left, chance = left.flat[small], np.exp(-rates.flat[small])
        for count in range(4 * _NORMAL_RATE):
            counts.flat[small], going = count, left > chance
            small, left, chance = small[going], (left - chance)[going], chance[going]
            chance *= rates.flat[small] / (count + 1)
            if not len(small):
                break
        return np.asarray(counts)
