"""Sums over rows that merge as rows do, and the means and error bars drawn from them."""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.data.bad_rows import Flag, warn
from vaeber.model.families import Bernoulli
from vaeber.model.graph import Graph

# Student's t at 99% by degrees of freedom. Intervals claim 95% but use this two-sided 98% point,
# because the errors of a few quasi-random replicates are skewed rather than normal.
_T_DEGREES = (1, 2, 3, 4, 5, 7, 10, 20)
_T_QUANTILES = (31.82, 6.965, 4.541, 3.747, 3.365, 2.998, 2.764, 2.528)
_COUNTS = ("n", "missing", "fractional", "overflowed", "impossible")


@dataclass(slots=True)
class Summary:
    """The sum of two summaries is the summary of both sets of rows."""

    n: int
    omit: bool
    """Whether means leave missing rows out. If not, one such row makes them NaN."""
    sums: dict[str, Any]
    """Over the rows that are not missing."""
    squares: dict[str, float]
    """Of those rows' distances from their mean."""
    missing: int = 0
    fractional: int = 0
    overflowed: int = 0
    impossible: int = 0
    first_overflow: int = 2**63

    def count_flags(self, flags: Array, first_row: int) -> Array | None:
        """Gives a mask of the rows that are not missing, or None if that is all of them."""
        scored, overflowed = flags & Flag.UNSCORED == 0, np.flatnonzero(flags & Flag.OVERFLOW)
        self.missing = self.n - int(np.count_nonzero(scored))
        self.fractional = int(np.count_nonzero(flags & Flag.FRACTIONAL))
        self.impossible = int(np.count_nonzero(flags & Flag.IMPOSSIBLE))
        if len(overflowed):
            self.overflowed, self.first_overflow = len(overflowed), first_row + int(overflowed[0])
        return scored if self.missing else None

    @np.errstate(all="ignore")
    def add_columns(
        self, columns: Mapping[str, Array], scored: Any, keys: Sequence[str], spread: Sequence[str]
    ) -> None:
        """Sums the `scored` rows of some columns, and for those in `spread` their squares too."""
        for key in keys:
            values = columns[key] if scored is None else columns[key][scored]
            self.sums[key] = total = float(np.add.reduce(values))
            if key in spread:
                centred = values - total / max(1, len(values))
                self.squares[key] = float(np.add.reduce(np.square(centred, out=centred)))

    @np.errstate(all="ignore")
    def __add__(self, other: "Summary") -> "Summary":
        a, b, squares = self.scored, other.scored, added(self.squares, other.squares)
        for key in squares if a and b else ():
            gap = self.sums[key] / a - other.sums[key] / b
            squares[key] += gap * gap * a * b / (a + b)  # Chan, Golub and LeVeque
        counts = {name: getattr(self, name) + getattr(other, name) for name in _COUNTS}
        first, omit = min(self.first_overflow, other.first_overflow), self.omit or other.omit
        sums = added(self.sums, other.sums)
        return Summary(omit=omit, sums=sums, squares=squares, first_overflow=first, **counts)

    @property
    def scored(self) -> int:
        return self.n - self.missing

    @property
    def divisor(self) -> float:
        """What turns a sum into a mean: NaN where there is no mean."""
        return (self.n - self.missing or math.nan) if self.omit or not self.missing else math.nan

    @property
    def counts(self) -> dict[str, int]:
        return {"n": self.n, "n_missing": self.missing}

    def binary(self, model: Graph) -> bool | None:
        """Whether every cell was a whole number; None unless a family is Bernoulli."""
        return not self.fractional if any(t.family is Bernoulli for t in model.terms) else None

    def mean(self, key: str) -> Any:
        return self.sums[key] / self.divisor

    def standard_error(self, key: str) -> float:
        return math.sqrt(self.squares[key] / (self.scored - 1 or math.nan) / self.divisor)

    def warn_of_overflow(self) -> None:
        if self.overflowed:
            others = f" and {self.overflowed - 1:,} more" if self.overflowed > 1 else ""
            warn(
                f"the bound overflowed to -inf at row {self.first_overflow}{others}; "
                "check the scale of x and of logvar"
            )


def student_t(degrees: float) -> float:
    """The multiple of a standard error that gives the half-width of an interval."""
    return _T_QUANTILES[bisect(_T_DEGREES, max(1, degrees + 1e-6)) - 1]


def added(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Any]:
    return {key: a.get(key, 0) + b.get(key, 0) for key in {**a, **b}}
