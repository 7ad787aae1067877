"""Counter-based noise for neural models: a function of the seed and the row's values alone."""

import numpy as np

from vaeber.backends import sobol
from vaeber.backends.protocol import Draws
from vaeber.backends.python import normal
from vaeber.data.types import Array, Floats

_GOLDEN_64 = np.uint64(0x9E3779B97F4A7C15)
_GOLDEN_32 = np.uint32(0x9E3779B9)
_SHUFFLE_ROUNDS = 6


def _mix64(word: Array) -> Array:
    """The SplitMix64 finaliser."""
    word = (word ^ word >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(word ^ word >> 31)


def _mix32(word: Array) -> Array:
    """Wellons's lowbias32."""
    word = (word ^ word >> 16) * np.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * np.uint32(0x846CA68B)
    return np.asarray(word ^ word >> 16)


def _derive(key: Array, index: Array | int) -> Array:
    """An independent key for each index."""
    return _mix64(key + (np.atleast_1d(np.asarray(index, np.uint64)) + 1) * _GOLDEN_64)


def _root(seed: int) -> Array:
    return _mix64(np.array([seed], np.uint64))


def _words(keys: Array, width: int) -> Array:
    """`width` random 32-bit words for each key."""
    low, high = keys.astype(np.uint32)[..., None], (keys >> 32).astype(np.uint32)[..., None]
    return _mix32(_mix32(low + np.arange(width, dtype=np.uint32) * _GOLDEN_32) ^ high)


def row_keys(x: Array, seed: int) -> Array:
    """A key for each row, from its raw values rounded to float32, with -0 and denormals as 0."""
    bits = x.astype(np.float64).astype(np.float32).view(np.uint32)
    bits[bits & 0x7F800000 == 0] = 0
    salted = bits + np.arange(x.shape[1], dtype=np.uint32) * _GOLDEN_32
    return _derive(_root(seed), _mix32(salted).sum(axis=1, dtype=np.uint64))


def normals(keys: Array, draws: Draws, indices: Array, m: int) -> Floats:
    """eps for the numbered draws of each row: rows x draws x m."""
    if draws.noise == "random":
        words = _words(_derive(keys[:, None], indices), m)
    else:
        points = normal.sobol_words(indices // draws.replicates, m) >> (sobol.BITS - 32)
        words = _words(_derive(keys[:, None], indices % draws.replicates), m) ^ points
    return normal.ndtri((words + 0.5) * 2.0**-32)


def binarize(p: Array, keys: Array) -> Array:
    """A Bernoulli(p) draw for each cell."""
    return np.asarray((_words(_mix64(keys), p.shape[1]) >> 8) * 2.0**-24 < p, p.dtype)


def step_seed(seed: int, step: int) -> int:
    """The seed of one training step."""
    return int(_derive(_root(seed), 2 * step)[0])


def shuffled(positions: Array, n: int, seed: int, epoch: int) -> Array:
    """The rows at these positions of an epoch's order: a Feistel network, walked until below n."""
    key = _derive(_root(seed), 2 * epoch + 1)
    half = max(3, ((n - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    rows = positions.astype(np.uint64)
    walking = np.ones(len(rows), bool)
    while walking.any():
        left, right = rows[walking] >> half, rows[walking] & mask
        for turn in range(_SHUFFLE_ROUNDS):
            left, right = right, left ^ _derive(key, right * _SHUFFLE_ROUNDS + turn) & mask
        rows[walking] = left << half | right
        walking = rows >= n
    return rows.astype(np.intp)
