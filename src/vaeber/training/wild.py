"""Finds the training cells that lie so far out that they must not set a scale, nor be learned."""

import math
from typing import NamedTuple

import numpy as np

from vaeber.data import Array, Floats
from vaeber.model.column_steps import ColumnSteps
from vaeber.training.rows import Rows

_TAIL = 0.05  # the most of a column that can be wild, on either side
_REACH = 3  # beyond the rest, in widths of the rest: 11.5 standard deviations of a normal
_FEWEST, _FEW_UNTIED = 10, 3

Found = dict[int, tuple[int, float]]
"""For each column that has wild cells, their number and the first."""


class Limits(NamedTuple):
    """Of each of the caller's columns."""

    low: Floats
    high: Floats
    steps: ColumnSteps | None

    def wild(self, x: Array) -> Array:
        cells = x[:, : len(self.low)]
        beyond = (cells < self.low) | (cells > self.high)
        return np.asarray(beyond | self.steps.outside(x) if self.steps else beyond)

    def blanked(self, x: Array) -> Floats:
        rows = x.astype(np.float64)
        rows[:, : len(self.low)][self.wild(x)] = np.nan
        return rows


@np.errstate(over="ignore", invalid="ignore")
def tame_range(values: Floats) -> tuple[float, float]:
    """Of a column's finite values. Where most are tied, the others say how wide it is."""
    if len(values) < _FEWEST:
        return -math.inf, math.inf
    ordered, tail = np.sort(values), max(1, int(_TAIL * len(values)))
    low, middle, high = ordered[[tail, len(values) // 2, -1 - tail]]
    if not len(untied := abs(values[values != middle] - middle)):
        return -math.inf, math.inf
    typical = np.quantile(untied, 0.5, method="lower")
    if len(untied) <= _FEW_UNTIED:  # too few to vouch for each other
        typical = 10 * max(1, abs(middle))
    width = max(high - low, 3 * typical)
    return low - _REACH * width, high + _REACH * width


def tame(values: Floats) -> Floats:
    low, high = tame_range(values)
    return values[(values >= low) & (values <= high)]


def limits_for(sample: Floats, unbounded: Array, steps: ColumnSteps | None) -> Limits:
    """`unbounded` says which of the columns that the networks see can have wild values."""
    cells = steps.apply(sample) if steps else sample
    ends = np.repeat([[-np.inf], [np.inf]], len(unbounded), axis=1)
    for at in np.flatnonzero(unbounded):
        ends[:, at] = tame_range(cells[np.isfinite(cells[:, at]), at])
    low, high = steps.invert(ends) if steps else ends
    return Limits(low, high, steps)


def without_wild(rows: Rows, limits: Limits) -> tuple[Rows, Found]:
    """The rows with NaN for wild cells, and what was found."""
    found = Found()
    for _, x in rows.blocks():
        wild = limits.wild(x)
        for at in np.flatnonzero(wild.any(axis=0)).tolist():
            count, first = found.get(at, (0, float(x[wild[:, at].argmax(), at])))
            found[at] = count + int(wild[:, at].sum()), first
    return rows.mapped(limits.blanked) if found else rows, dict(sorted(found.items()))
