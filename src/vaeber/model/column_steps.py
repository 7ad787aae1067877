"""What a table's model does to each column before its scaler: the twin of csrc/neural/input.h."""

from typing import NamedTuple

import numpy as np

from vaeber.data import Array, Floats


class ColumnSteps(NamedTuple):
    """The tensors of the op "columns". Each has a number for each column that the networks see."""

    source: Floats
    """Its place in the caller's rows. Columns of one family lie together, for speed."""
    low: Floats
    high: Floats
    whole: Floats
    """1 if it cannot hold a fraction."""
    logged: Floats
    """1 if the networks see log(x + offset) in place of x + offset."""
    offset: Floats
    penalty: Floats
    """The nats that a cell costs if the column cannot hold it. The likelihood then skips it."""

    @property
    def order(self) -> Array:
        return self.source.astype(np.intp)

    def outside(self, x: Array) -> Array:
        """Which cells of the caller's rows their columns cannot hold."""
        low, high, whole = np.array([self.low, self.high, self.whole])[:, np.argsort(self.source)]
        cells = x[:, : len(low)].astype(np.float64, copy=False)
        beyond = (cells < low) | (cells > high) | ((whole > 0) & (cells != np.rint(cells)))
        return np.asarray(beyond & np.isfinite(cells))

    @np.errstate(all="ignore")
    def apply(self, x: Array) -> Floats:
        """With NaN for such cells. Any further columns stay as they are."""
        rows, logged = x.astype(np.float64), np.flatnonzero(self.logged)
        d = len(self.source)
        rows[:, :d] = np.where(self.outside(x), np.nan, rows[:, :d])[:, self.order] + self.offset
        rows[:, logged] = np.log(rows[:, logged])
        return rows

    def log_factors(self, x: Array) -> Floats:
        """What each row's density gains from the logarithms' Jacobian, less its penalties."""
        logs = self.apply(x)[:, np.flatnonzero(self.logged)]
        jacobian = -logs.sum(axis=1, where=np.isfinite(logs))
        return np.asarray(jacobian - self.penalties(x).sum(axis=1))

    def penalties(self, x: Array) -> Floats:
        return np.asarray(self.outside(x) * self.penalty[np.argsort(self.source)])

    @np.errstate(over="ignore")
    def invert(self, rows: Array) -> Floats:
        """Within each column's limits."""
        values = np.where(self.logged, np.exp(rows, dtype=np.float64), rows) - self.offset
        return np.asarray(values.clip(self.low, self.high)[:, np.argsort(self.source)])

    def check(self, width: int) -> int:
        if any(np.shape(values) != (width,) for values in self):
            raise ValueError(f"each of the columns' steps must have {width} values")
        if not np.array_equal(np.sort(self.source), np.arange(width)):
            raise ValueError("the columns' steps must take each column once")
        if not np.isin([self.whole, self.logged], [0, 1]).all() or (self.penalty <= 0).any():
            raise ValueError("a column's whole and logged must be 0 or 1, and its penalty positive")
        if np.any((self.low > self.high) | ((self.logged != 0) & (self.low <= -self.offset))):
            raise ValueError("a column needs low <= high, and under a logarithm low > -offset")
        return width
