"""The Pareto k of importance weights: the twin of csrc/neural/pareto.h, which cites the method."""

import math

import numpy as np

from vaeber.data import Floats
from vaeber.model.functions import log_sum_exp

_FEWEST_IN_TAIL = 5
_FLAT_TAIL = 1e-3


def largest(log_weights: Floats, draws: int) -> Floats:
    """Each row's tail for so many draws in all, after the weight below it, in rising order."""
    return np.sort(log_weights)[:, -1 - math.ceil(min(draws / 5, 3 * math.sqrt(draws))) :]


@np.errstate(all="ignore")
def pareto_k(kept: Floats) -> float:
    """Of one row of `largest`."""
    if len(kept) > _FEWEST_IN_TAIL and kept[-1] - kept[0] < _FLAT_TAIL:
        return -1
    weights = np.exp(kept - kept[-1])
    floor = max(weights[0], np.finfo(float).tiny)
    x = (weights[weights > floor] - floor) / (1 - floor)
    if (n := len(x)) < _FEWEST_IN_TAIL:
        return math.inf
    grid, quartile = 30 + math.isqrt(n), x[(n + 2) // 4 - 1]
    b = 1 + (1 - np.sqrt(grid / (np.arange(grid) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-b[:, None] * x).mean(axis=1)
    fits = n * (np.log(-b / shapes) - shapes - 1)
    k = float(np.log1p(-(np.exp(fits - log_sum_exp(fits)) @ b) * x).sum() + 5) / (n + 10)
    return math.inf if math.isnan(k) else k
