"""`mc_error`, from sums that merge as rows do.

Distinct rows err independently, and equal rows alike. So rows fall into buckets by their noise key,
and each bucket sums its rows' deviations, scaled so that the squares of all the sums add up to the
variance of the total. The deviations are those of a rule's own replicates, or of spare runs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vaeber.backends.protocol import MAX_REPLICATES
from vaeber.data import Array, Floats
from vaeber.estimate.summary import Summary, student_t

_BUCKETS = 64
# A spare run is compared with the row's own, so a large error widens its own bar, and few runs
# need no t quantile. This multiple is measured: see docs/models.md.
_SPARE_MULTIPLE = 2.8


@np.errstate(all="ignore")
def replicate_sums(keys: Array, without: Floats) -> Floats:
    """By the jackknife, from each row's estimates that leave out one replicate each."""
    count = without.shape[1]
    deviations = without - without.sum(axis=1, keepdims=True) / count
    cells = (keys % _BUCKETS).astype(np.intp)[:, None] * count + np.arange(count)
    sums = np.bincount(cells.ravel(), deviations.ravel(), _BUCKETS * count)
    return np.asarray(sums.reshape(_BUCKETS, count) * math.sqrt(1 - 1 / count))


@np.errstate(all="ignore")
def spare_sums(
    keys: Array, values: Floats, spread: Floats, most: int, rerun: Callable[[Array, Array], Floats]
) -> Floats:
    """From up to `most` runs on each of some rows. `rerun(rows, runs)` gives their other values."""
    rows, runs, scale = _sample(keys, spread, most)
    deviations = (rerun(rows, runs) - values[rows]) * scale
    cells = (keys[rows] % _BUCKETS).astype(np.intp) * MAX_REPLICATES + runs
    return np.asarray(np.bincount(cells, deviations, _BUCKETS * MAX_REPLICATES), float)


def _sample(keys: Array, spread: Floats, most: int) -> tuple[Array, Array, Any]:
    """For each spare run its row, its number, and the scale that makes it stand for all rows.

    This is priority sampling (Duffield, Lund and Thorup 2007). A row's chance follows its likely
    share of the variance, and its luck comes from its key, so that its copies in other blocks of
    rows are picked with it.
    """
    n = len(keys)
    if n == 1:
        return np.zeros(most, np.intp), np.arange(most), math.sqrt(0.5 / most)
    bits = n.bit_length()  # with the row's number in its key's low bits, no argsort is needed
    packed = np.sort(keys >> bits << bits | np.arange(n, dtype=np.uint64))
    firsts = np.flatnonzero(np.concatenate([[True], (packed[1:] ^ packed[:-1]) >> bits != 0]))
    rows = (packed[firsts] & (1 << bits) - 1).astype(np.intp)
    copies, spread = np.diff(firsts, append=n), np.fmin(np.abs(spread[rows]), 1e200)
    typical = np.sort(spread[:64])[min(64, len(rows)) // 2]
    weights = copies**2 * (spread + typical / 4 + 1e-200)
    luck = ((packed[firsts] >> 32) + 0.5) * 2.0**-32

    budget = (6 + math.isqrt(len(rows))) * most // 4
    top = np.argpartition(luck / weights, min(budget, len(rows) - 1))[: budget + 1]
    costs = (luck[top, None] + np.arange(most)) / weights[top, None]
    limit = np.sort(costs, axis=None)[budget] if costs.size > budget else np.inf
    picked, runs = np.nonzero(costs < limit)
    top = top[picked]
    return rows[top], runs, copies[top] / np.sqrt(2 * np.minimum(most, weights[top] * limit))


def jackknife_variance(without_each: Floats) -> Floats:
    """The variance of each row's estimate, from the estimates that leave out one run each."""
    return np.asarray((without_each.shape[1] - 1) * without_each.var(axis=1))


def pooled_t(variances: Floats, runs: int) -> float:
    """`student_t` for a sum of variances that each come from so many runs (Satterthwaite)."""
    return student_t(np.nan_to_num((runs - 1) / np.square(variances / variances.sum()).sum()))


def monte_carlo_error(summary: Summary, metric: str) -> float:
    """Half the width of an interval that covers the expected mean about 95% of the time or more.

    NaN where there is no bar, or no finite mean.
    """
    own, spare = (summary.sums.get(f"{metric} {kind}") for kind in ("replicates", "spares"))
    if summary.overflowed or (own is None and spare is None):
        return math.nan
    with np.errstate(all="ignore"):
        square = 0.0 if spare is None else _SPARE_MULTIPLE**2 * float(np.vdot(spare, spare))
        if own is not None and (total := float((squares := np.vecdot(own, own)).sum())):
            square += pooled_t(squares, own.shape[1]) ** 2 * total
    return math.sqrt(square) / summary.divisor
