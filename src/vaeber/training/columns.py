"""What the defaults need to know about each column, gathered a block at a time."""

import math
from functools import cached_property

import numpy as np

from vaeber.data import Floats
from vaeber.data.arrays import require_finite
from vaeber.data.bad_rows import Flag
from vaeber.model.graph import Graph
from vaeber.training.rows import Rows

_ROUNDING_ULPS = 4


class Columns:
    """Refuses a cell that is not finite. Each further statistic costs a pass, so it waits."""

    def __init__(self, rows: Rows, n_covariates: int = 0) -> None:
        self.rows, self.d = rows, rows.d - n_covariates
        self.least, self.most = math.inf, -math.inf
        for start, block in rows.blocks():
            least, most = float(block.min()), float(block.max())
            if not math.isfinite(most - least):
                for name, cells in zip(
                    (rows.name, "covariates"), np.hsplit(block, [self.d]), strict=True
                ):
                    require_finite(cells, name, start, "; drop or fill such rows before training")
            self.least, self.most = min(self.least, least), max(self.most, most)

    @cached_property
    def binary(self) -> bool:
        return all(((x == 0) | (x == 1))[:, : self.d].all() for _, x in self.rows.blocks())

    @cached_property
    def ends(self) -> Floats:
        """The lowest and the highest value of each column."""
        low, high = np.full(self.rows.d, np.inf), np.full(self.rows.d, -np.inf)
        for _, x in self.rows.blocks():
            low, high = np.minimum(low, x.min(axis=0)), np.maximum(high, x.max(axis=0))
        return np.array([low, high])

    @cached_property
    def mean(self) -> Floats:
        """Summed as offsets from the first row, so that a constant column's is exact."""
        first = self.rows.take(np.arange(1))[0].astype(np.float64)
        offsets = sum((x - first).sum(axis=0) for _, x in self.rows.blocks())
        return np.asarray(first + offsets / self.rows.n)

    @cached_property
    def spread(self) -> Floats:
        """The standard deviation, or 1 for a column that is constant up to rounding."""
        low, high = self.ends
        constant = high - low <= _ROUNDING_ULPS * np.spacing(np.abs(high))
        unit = np.where(constant, 1.0, high - low)  # squares in it neither overflow nor vanish
        squares = sum((((x - self.mean) / unit) ** 2).sum(axis=0) for _, x in self.rows.blocks())
        return np.where(constant, 1.0, unit * np.sqrt(squares / self.rows.n))

    def class_shares(self, columns: range, classes: int) -> Floats:
        """For each of these columns, the share of the rows in each class."""
        counts, offsets = np.zeros(len(columns) * classes), classes * np.arange(len(columns))
        for _, x in self.rows.blocks():
            labels = x[:, columns].astype(np.float64).clip(0, classes - 1).astype(np.intp)
            counts += np.bincount((labels + offsets).ravel(), minlength=len(counts))
        return counts / self.rows.n

    @np.errstate(over="ignore")
    def within(self, model: Graph, low: float, high: float) -> bool:
        """Whether the networks see only values in [low, high]."""
        seen = np.array([self.least, self.most]).astype(model.dtype)
        if model.scaler or model.n_covariates:
            seen = model.scaled(self.ends)[:, : self.d]
        return bool(seen.min() >= low and seen.max() <= high)

    def require_support(self, model: Graph) -> None:
        """Raises for the first cell that the likelihood cannot have."""
        limits = {
            (low, high, fraction == Flag.OUTSIDE) for _, low, high, fraction, *_ in model.supports
        }
        if any(whole or not self.within(model, low, high) for low, high, whole in limits):
            for start, block in self.rows.blocks():
                model.require_support(block, self.rows.name, start)
