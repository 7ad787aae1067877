"""Statistics of scored rows that merge exactly as rows do, and the error bars drawn from them."""

import math
from bisect import bisect
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from vaeber.backends.protocol import Estimator, Flag, Scores
from vaeber.data.types import Floats

# Student's t at 99.5% by degrees of freedom. Intervals claim 95% but use this two-sided 99% point,
# because the errors of a few quasi-random replicates are skewed rather than normal.
_T_DEGREES = (1, 2, 3, 4, 5, 7, 10, 20)
_T_QUANTILES = (63.66, 9.925, 5.841, 4.604, 4.032, 3.499, 3.169, 2.845)
_UNSCORED = int(Flag.MISSING | Flag.OUT_OF_RANGE)


@dataclass(frozen=True)
class Moments:
    """The count, the sum and the centred sum of squares of some values."""

    count: int
    total: float
    squares: float

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: Floats) -> Self:
        total = float(values.sum())
        centred = values - total / max(1, len(values))
        return cls(len(values), total, float(np.square(centred, out=centred).sum()))

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, self.mean - other.mean
        between = gap * gap * self.count * other.count / count  # Chan, Golub and LeVeque
        return Moments(count, self.total + other.total, self.squares + other.squares + between)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def standard_error(self) -> float:
        if self.count < 2:
            return math.nan
        return math.sqrt(self.squares / (self.count - 1) / self.count)


@dataclass(frozen=True)
class Summary:
    """Sums over scored rows. The sum of two summaries is the summary of both sets of rows."""

    value: Moments
    recon: float
    kl: float
    ess: float
    latent: Floats
    curve: Floats
    buckets: Floats
    unscored: int
    not_binary: int
    overflowed: int

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, scores: Scores) -> Self:
        columns = [scores.value, scores.recon, scores.kl, scores.ess]
        unscored = not_binary = overflowed = 0
        if np.count_nonzero(scores.flags):
            unscored, not_binary, overflowed = (
                int(np.count_nonzero(scores.flags & int(flag)))
                for flag in (_UNSCORED, Flag.NOT_BINARY, Flag.OVERFLOW)
            )
        if unscored:
            kept = scores.flags & _UNSCORED == 0
            columns = [column[kept] if len(column) else column for column in columns]
        value, *others = columns
        recon, kl, ess = map(float, map(np.add.reduce, others))
        totals = (scores.latent, scores.curve, scores.buckets)
        return cls(Moments.of(value), recon, kl, ess, *totals, unscored, not_binary, overflowed)

    @np.errstate(all="ignore")
    def __add__(self, other: "Summary") -> "Summary":
        return Summary(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


def student_t(degrees: float) -> float:
    """The multiple of a standard error that gives the half-width of an interval."""
    return _T_QUANTILES[bisect(_T_DEGREES, max(1, degrees)) - 1]


@np.errstate(all="ignore")
def monte_carlo_error(buckets: Floats, rows: float, estimator: Estimator) -> float:
    """Half the width of an interval that covers the expected mean at least 95% of the time.

    Replicates are independent, and so are buckets, because equal rows share a bucket.
    NaN with a single replicate.
    """
    replicates = buckets.shape[1]
    if replicates < 2:
        return math.nan
    centred = buckets - buckets.sum(axis=1, keepdims=True) / replicates
    squares = np.vecdot(centred, centred)
    total = float(squares.sum())
    if not 0 < total < math.inf:
        return total / rows
    shares, variance = squares / total, total / (replicates - 1)
    degrees = (replicates - 1) / float(shares @ shares)  # Satterthwaite
    # Under heavy-tailed weights, pooling the replicates hardly lowers a log-mean's variance.
    pooled = variance if estimator == "importance" else variance / replicates
    return student_t(degrees) * math.sqrt(pooled) / rows
