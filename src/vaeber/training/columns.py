"""What the defaults need to know about each column, gathered a block at a time."""

import math
from functools import cached_property

import numpy as np

from vaeber.data import Floats
from vaeber.data.arrays import require_finite
from vaeber.model.families import Family
from vaeber.model.graph import Graph
from vaeber.training.rows import Rows

_ROUNDING_ULPS = 4


class Columns:
    """Refuses a cell that is not finite. Each further statistic costs a pass, so it waits."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.least, self.most = math.inf, -math.inf
        for start, block in rows.blocks():
            least, most = float(block.min()), float(block.max())
            if not math.isfinite(most - least):
                require_finite(block, rows.name, start, "; drop or fill such rows before training")
            self.least, self.most = min(self.least, least), max(self.most, most)

    @cached_property
    def binary(self) -> bool:
        return all(((x == 0) | (x == 1)).all() for _, x in self.rows.blocks())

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

    def within(self, model: Graph, low: float, high: float) -> bool:
        """Whether the networks see only values in [low, high]."""
        seen = model.scaled(self.ends if model.scaler else np.array([self.least, self.most]))
        return bool(seen.min() >= low and seen.max() <= high)

    def require_support(self, model: Graph) -> None:
        """Raises for the first cell that the likelihood cannot have."""
        limited = {term.family.support for term in model.terms} - {Family.support}
        if not all(self.within(model, *support) for support in limited):
            for start, block in self.rows.blocks():
                model.require_support(block, self.rows.name, start)
