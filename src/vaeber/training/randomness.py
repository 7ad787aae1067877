"""Independent random streams, each a function of the seed, a purpose and a step."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    WEIGHTS = 0
    SPLIT = 1
    STEP = 2
    VALIDATION = 3
    CHAINS = 4


def stream(seed: int, purpose: Purpose, step: int = 0) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, step)))
