"""Finds the training cells that lie so far out that they must not set a scale, nor be learned."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vaeber.data import Array, Floats
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.families import Family, Gaussian
from vaeber.training.rows import Rows

TAIL = 0.05  # the most of a column that can be wild on either side, but for a mark
_REACH = 3  # beyond the rest, in widths of the rest: 11.5 standard deviations of a normal
_HEAVY_REACH = 30
_FEWEST, _FEW_UNTIED = 10, 3
_MARK = re.compile(r"-?99+(\.9+)?|-3276[78]|65535|-?[\d.]+e\+[23]\d")  # usual for "no reading"

Found = dict[int, tuple[int, float]]
"""For each column that has wild cells, their number and the first."""


class _Limits(NamedTuple):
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


def tame(values: Floats) -> Floats:
    """Of a column's finite values."""
    values = _within(values, *_unmarked_range(values))
    return _within(values, *_tame_range(values))


def without_wild(
    rows: Rows, families: Sequence[type[Family]], steps: ColumnSteps | None
) -> tuple[Rows, Found]:
    """The rows with NaN for wild cells. `families` has one for each column after the `steps`."""
    limits, found = _limits(rows.sample()[:, : len(families)], families, steps), Found()
    for _, x in rows.blocks():
        wild = limits.wild(x)
        for at in np.flatnonzero(wild.any(axis=0)).tolist():
            count, first = found.get(at, (0, float(x[wild[:, at].argmax(), at])))
            found[at] = count + int(wild[:, at].sum()), first
    return rows.mapped(limits.blanked).gathered() if found else rows, dict(sorted(found.items()))


@np.errstate(all="ignore")
def _limits(sample: Floats, families: Sequence[type[Family]], steps: ColumnSteps | None) -> _Limits:
    """Counts are measured in their logarithm, and heavy tails get more room."""
    unmarked, ends = np.tile([[-np.inf], [np.inf]], (2, 1, len(families)))
    cells = steps.apply(sample) if steps else sample
    for at, family in enumerate(families):
        if family.support[1] < np.inf or family.takes_total:
            continue
        raw = sample[:, source := steps.order[at] if steps else at]
        low, high = unmarked[:, source] = _unmarked_range(raw[np.isfinite(raw)])
        values = cells[(raw >= low) & (raw <= high) & np.isfinite(cells[:, at]), at]
        if family.discrete:
            ends[1, at] = np.expm1(_tame_range(np.log1p(values[values >= 0]))[1])
        else:
            ends[:, at] = _tame_range(values, _REACH if family is Gaussian else _HEAVY_REACH)
    low, high = steps.invert(ends) if steps else ends
    return _Limits(np.maximum(low, unmarked[0]), np.minimum(high, unmarked[1]), steps)


def _within(values: Floats, low: float, high: float) -> Floats:
    return values[(values >= low) & (values <= high)]


def _unmarked_range(values: Floats) -> tuple[float, float]:
    """Just short of an end such as -9999, however common, if the other values make it wild."""
    ends = {end for end in ([values.min(), values.max()] if len(values) else []) if _is_mark(end)}
    low, high = _tame_range(values[~np.isin(values, [*ends])]) if ends else (0, 0)
    lowest = max((np.nextafter(end, 0) for end in ends if end < min(low, 0)), default=-math.inf)
    return lowest, min(
        (np.nextafter(end, 0) for end in ends if end > max(high, 0)), default=math.inf
    )


def _is_mark(value: float) -> bool:
    return _MARK.fullmatch(f"{value:.7g}") is not None


@np.errstate(over="ignore", invalid="ignore")
def _tame_range(values: Floats, reach: float = _REACH) -> tuple[float, float]:
    """Where most values are tied, the others say how wide the column is."""
    if len(values) < _FEWEST:
        return -math.inf, math.inf
    ordered, tail = np.sort(values), max(1, int(TAIL * len(values)))
    low, middle, high = ordered[[tail, len(values) // 2, -1 - tail]]
    if not len(untied := abs(values[values != middle] - middle)):
        return -math.inf, math.inf
    typical = np.quantile(untied, 0.5, method="lower")
    if len(untied) <= _FEW_UNTIED:  # too few to vouch for each other
        typical = 10 * max(1, abs(middle))
    width = max(high - low, 3 * typical)
    return low - reach * width, high + reach * width
