"""What the defaults need to know about each column, gathered a block at a time."""

from functools import cached_property

import numpy as np

from vaeber._arrays import require_finite
from vaeber._types import Floats
from vaeber.model.scoring import require_probabilities
from vaeber.network import Network, Scaler
from vaeber.training.rows import Rows

_ROUNDING_ULPS = 4


class Columns:
    """The range, mean and spread of each column. Refuses a cell that is not finite."""

    def __init__(self, rows: Rows, name: str) -> None:
        self.rows, self.name, self.binary = rows, name, True
        self.low, self.high = np.full(rows.d, np.inf), np.full(rows.d, -np.inf)
        self.mean = np.zeros(rows.d)
        for start, block in rows.blocks():
            low, high = block.min(axis=0), block.max(axis=0)
            if not np.isfinite([low, high]).all():
                require_finite(block, name, start, "; drop or fill such rows before training")
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            self.mean += block.sum(axis=0, dtype=np.float64) / rows.n
            self.binary = self.binary and bool(((block == 0) | (block == 1)).all())

    @cached_property
    def spread(self) -> Floats:
        """The standard deviation, or 1 for a column that is constant up to rounding."""
        span = self.high - self.low
        constant = span <= _ROUNDING_ULPS * np.spacing(np.abs(self.high))
        unit = np.where(constant, 1.0, span)  # squares in this unit neither overflow nor vanish
        squares = sum((((x - self.mean) / unit) ** 2).sum(axis=0) for _, x in self.rows.blocks())
        return np.where(constant, 1.0, unit * np.sqrt(squares / self.rows.n))

    def standardizer(self) -> Scaler:
        return Scaler(np.clip(self.mean, self.low, self.high), self.spread)

    def within_unit_range(self, network: Network) -> bool:
        """Whether the networks see only values in [0, 1]."""
        ends = np.array([self.low, self.high])
        with np.errstate(over="ignore"):
            ends = (network.scaler.apply(ends) if network.scaler else ends).astype(network.dtype)
        return bool(ends.min() >= 0 and ends.max() <= 1)

    def require_support(self, network: Network) -> None:
        """Raises for the first cell that the likelihood cannot have."""
        if network.is_bernoulli and not self.within_unit_range(network):
            for start, block in self.rows.blocks():
                try:
                    require_probabilities(network, block, start)
                except ValueError as error:
                    raise ValueError(self.name + str(error).removeprefix("x")) from None
