"""Keys derived from a seed, and the order of an epoch's rows, as both backends compute them."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from vaeber.data import Array

_GOLDEN_64 = np.uint64(0x9E3779B97F4A7C15)
_SHUFFLE_ROUNDS = 6


def mix64(word: Array) -> Array:
    """The SplitMix64 finaliser."""
    word = (word ^ word >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(word ^ word >> 31)


def derive(key: Array, index: Array | int) -> Array:
    """An independent key for each index."""
    return mix64(key + (np.atleast_1d(np.asarray(index, np.uint64)) + 1) * _GOLDEN_64)


def root(seed: int | Array) -> Array:
    return mix64(np.array(seed, np.uint64, ndmin=1))


def step_seed(seed: int, step: int) -> int:
    """The seed of one training step."""
    return int(derive(root(seed), 2 * step)[0])


@lru_cache(maxsize=64)
def side_seed(seed: int, purpose: int) -> int:
    """The seed of draws that must be independent of those behind a value."""
    return int(derive(mix64(root(seed)), purpose)[0])


def shuffled(positions: Array, n: int, seed: int, epoch: int) -> Array:
    """The rows at these positions of an epoch's order: a Feistel cipher, applied until below n."""
    key = derive(root(seed), 2 * epoch + 1)
    half = max(3, ((n - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    rows = positions.astype(np.uint64)
    walking = np.ones(len(rows), bool)
    while walking.any():
        left, right = rows[walking] >> half, rows[walking] & mask
        for turn in range(_SHUFFLE_ROUNDS):
            left, right = right, left ^ derive(key, right * _SHUFFLE_ROUNDS + turn) & mask
        rows[walking] = left << half | right
        walking = rows >= n
    return rows.astype(np.intp)


def minibatches(n: int, size: int, seed: int | None, steps: range) -> Iterator[tuple[int, Array]]:
    """Each step with the numbers of its rows, which are shuffled if there is a seed."""
    step, per_epoch = steps.start, -(-n // size)
    while step < steps.stop:
        epoch, batch = divmod(step, per_epoch)
        order = np.arange(batch * size, min(n, (batch + steps.stop - step) * size))
        order = order if seed is None else shuffled(order, n, seed, epoch)
        for start in range(0, len(order), size):
            yield step, order[start : start + size]
            step += 1
