"""Quantiles of the chi distribution, as one Chebyshev series that both backends evaluate."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.polynomial import chebyshev

from vaeber.data import Floats

# As in csrc/vaeber.h and csrc/neural/rule.h.
TERMS = 24
REACH = 6.4  # past the normal quantile of any 32-bit word


@lru_cache(maxsize=16)
def log_radius(degrees: int) -> Floats:
    """The series in t / REACH for the log of the quantile that has normal score t. Error: 2e-7."""
    # The nodes are radii, whose scores are easy, spread by Wilson and Hilferty's cube.
    spread, nodes = math.sqrt(2 / (9 * degrees)), 1.05 * REACH * np.cos(np.linspace(0, np.pi, 96))
    squares = degrees * np.maximum(1 - spread**2 + spread * nodes, 0.1) ** 3
    for _ in range(4):  # Newton's method in log r^2 brings them to the scores that were wanted
        scores, slopes = _scores(squares, degrees)
        squares *= np.exp((nodes - scores) / slopes)
    scores, _ = _scores(squares, degrees)
    series: Floats = chebyshev.chebfit(scores / REACH, np.log(squares) / 2, TERMS - 1)
    series.flags.writeable = False
    return series


def _scores(squares: Floats, degrees: int) -> tuple[Floats, Floats]:
    """The normal scores of chi-square values, and their slopes in the log of the value.

    With a = degrees / 2 and y = value / 2, the lower tail is the sum over k >= 0 of
    e^-y y^(a + k) / (a + k)!, and the upper one has the terms below those, and for odd degrees
    erfc(sqrt(y)).
    """
    y, below = squares / 2, degrees // 2
    powers = degrees / 2 + np.arange(-below, 60 + 20 * math.isqrt(degrees))
    factorials = np.array([math.lgamma(power + 1) for power in powers])
    terms = np.exp(np.outer(np.log(y), powers) - y[:, None] - factorials)
    rest = degrees % 2 * np.array([math.erfc(root) for root in np.sqrt(y)])
    lower, upper = terms[:, below:].sum(axis=1), terms[:, :below].sum(axis=1) + rest
    tails = np.array([NormalDist().inv_cdf(tail) for tail in np.minimum(lower, upper)])
    scores = np.where(lower < upper, tails, -tails)
    return scores, degrees / 2 * terms[:, below] * math.sqrt(2 * math.pi) * np.exp(scores**2 / 2)
