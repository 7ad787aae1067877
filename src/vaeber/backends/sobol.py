"""Joe and Kuo's direction numbers (new-joe-kuo-6.21201), which both backends use."""

from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from vaeber.data import Array

BITS = 52
MAX_DIMENSIONS = 21_201


@cache
def _table() -> tuple[Array, Array]:
    with np.load(Path(__file__).parents[1] / "assets" / "joe_kuo.npz") as table:
        return table["polynomial"], table["initial"]


@lru_cache(maxsize=16)
def directions(dimensions: int) -> Array:
    """A 52 x dimensions array of 52-bit words; point i is the XOR of the rows at i's set bits."""
    polynomial, initial = (column[:dimensions].astype(np.int64) for column in _table())
    degree = np.frexp(polynomial)[1] - 1
    numbers = np.zeros((BITS, dimensions), np.int64)
    numbers[: initial.shape[1]] = initial.T
    for order in np.unique(degree[1:]).tolist():
        group = degree == order
        # m_k = m_(k-s) xor the XOR over lags i of 2^i a_i m_(k-i), for a polynomial of degree s.
        lags = np.arange(order, 0, -1)[:, None]
        taps = (polynomial[group] >> (order - lags) & 1) << lags
        odd = numbers[:, group]
        for k in range(order, BITS):
            odd[k] = odd[k - order] ^ np.bitwise_xor.reduce(taps * odd[k - order : k])
        numbers[:, group] = odd
    numbers[:, 0] = 1  # the van der Corput sequence
    words = (numbers << np.arange(BITS - 1, -1, -1)[:, None]).astype(np.uint64)
    words.flags.writeable = False
    return words
