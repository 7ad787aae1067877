"""Counter-based noise for neural models: a function of the seed and the row's values alone."""

import numpy as np

from vaeber.backends import sobol
from vaeber.backends.keys import derive, mix64, root
from vaeber.backends.protocol import Rule
from vaeber.backends.python import normal
from vaeber.data import Array, Floats

_GOLDEN_32 = np.uint32(0x9E3779B9)


def _mix32(word: Array) -> Array:
    """Wellons's lowbias32."""
    word = (word ^ word >> 16) * np.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * np.uint32(0x846CA68B)
    return np.asarray(word ^ word >> 16)


def _words(keys: Array, width: int) -> Array:
    """`width` random 32-bit words for each key."""
    low, high = keys.astype(np.uint32)[..., None], (keys >> 32).astype(np.uint32)[..., None]
    return _mix32(_mix32(low + np.arange(width, dtype=np.uint32) * _GOLDEN_32) ^ high)


def row_keys(x: Array, seed: int) -> Array:
    """A key for each row, from its raw values rounded to float32, with -0 and denormals as 0."""
    bits = x.astype(np.float64).astype(np.float32).view(np.uint32)
    bits[bits & 0x7F800000 == 0] = 0
    salted = bits + np.arange(x.shape[1], dtype=np.uint32) * _GOLDEN_32
    return derive(root(seed), _mix32(salted).sum(axis=1, dtype=np.uint64))


def normals(keys: Array, rule: Rule, indices: Array, m: int) -> Floats:
    """eps for the numbered draws of each row: rows x draws x m."""
    if rule.noise == "random":
        words = _words(derive(keys[:, None], indices), m)
    else:
        points = normal.sobol_words(indices // rule.replicates, m) >> (sobol.BITS - 32)
        words = _words(derive(keys[:, None], indices % rule.replicates), m) ^ points
    return normal.ndtri((words + 0.5) * 2.0**-32)


def binarize(p: Array, keys: Array) -> Array:
    """A Bernoulli(p) draw for each cell."""
    return np.asarray((_words(mix64(keys), p.shape[1]) >> 8) * 2.0**-24 < p, p.dtype)
