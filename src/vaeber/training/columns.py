"""What the defaults need to know about each column, gathered a block at a time."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from vaeber.data import Array, Floats
from vaeber.data.arrays import require_finite
from vaeber.data.bad_rows import Flag
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.graph import Graph
from vaeber.training.rows import Rows

_ROUNDING_ULPS = 4


class Columns:
    """Of the observed cells, after any `steps`. Refuses an infinite cell and a missing covariate.

    Each further statistic costs a pass, so it waits.
    """

    def __init__(self, rows: Rows, n_covariates: int = 0, steps: ColumnSteps | None = None) -> None:
        self.rows, self.d, self.steps = rows, rows.d - n_covariates, steps
        self.least, self.most, self.counts = math.inf, -math.inf, np.full(rows.d, rows.n)
        for start, block in rows.blocks():
            x = steps.apply(block) if steps else block
            least, most = float(x.min()), float(x.max())
            if not math.isfinite(most - least):
                cells, covariates = np.hsplit(block, [self.d])
                advice = "; drop or fill such rows before training"
                require_finite(np.where(np.isnan(cells), 0, cells), rows.name, start, advice)
                require_finite(covariates, "covariates", start, advice)
                self.counts -= np.isnan(x).sum(axis=0)
                least, most = float(np.fmin.reduce(x, None)), float(np.fmax.reduce(x, None))
            self.least, self.most = min(self.least, least), max(self.most, most)
        self.gaps = np.flatnonzero(self.counts < rows.n)
        """The columns that have any."""

    def _blocks(self) -> Iterator[Array]:
        return (self.steps.apply(x) if self.steps else x for _, x in self.rows.blocks())

    def _summed(self, cells: Array) -> Array:
        return np.asarray((np.nansum if len(self.gaps) else np.sum)(cells, axis=0))

    @cached_property
    def binary(self) -> bool:
        return all(((x == 0) | (x == 1) | (x != x))[:, : self.d].all() for x in self._blocks())

    @cached_property
    def ends(self) -> Floats:
        """The lowest and the highest value of each column."""
        low, high = np.full(self.rows.d, np.inf), np.full(self.rows.d, -np.inf)
        for x in self._blocks():
            low, high = np.fmin(low, np.fmin.reduce(x)), np.fmax(high, np.fmax.reduce(x))
        return np.array([low, high])

    @cached_property
    def mean(self) -> Floats:
        """Summed as offsets from one of its values, so that a constant column's is exact."""
        first = next(self._blocks())[0].astype(np.float64)
        first = np.where(np.isnan(first), self.ends[0], first) if len(self.gaps) else first
        return np.asarray(
            first + sum(self._summed(x - first) for x in self._blocks()) / self.counts
        )

    @cached_property
    def constant(self) -> Array:
        """Up to rounding."""
        low, high = self.ends
        return np.asarray(high - low <= _ROUNDING_ULPS * np.spacing(np.abs(high)))

    @cached_property
    def spread(self) -> Floats:
        """The standard deviation, or 1 for a constant column."""
        low, high = self.ends
        unit = np.where(self.constant, 1.0, high - low)  # squares in it neither overflow nor vanish
        squares = sum(self._summed(((x - self.mean) / unit) ** 2) for x in self._blocks())
        return np.where(self.constant, 1.0, unit * np.sqrt(squares / self.counts))

    @cached_property
    def resolution(self) -> Floats:
        """The distance from a typical value to the nearest other one; inf if there is none."""
        found, sample = [], self.rows.sample()
        for cells in (self.steps.apply(sample) if self.steps else sample).T[: self.d]:
            values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
            apart = np.diff(values, prepend=-np.inf, append=np.inf)
            nearest = np.sort(np.minimum(apart[:-1], apart[1:]).repeat(counts))
            found.append(nearest[len(nearest) // 2] if len(nearest) else np.inf)
        return np.where(self.constant[: self.d], np.inf, found)

    def class_shares(self, columns: range, classes: int) -> Floats:
        """For each of these columns, the share of its cells in each class."""
        counts, offsets = np.zeros(len(columns) * classes), classes * np.arange(len(columns))
        for x in self._blocks():
            labels = x[:, columns].astype(np.float64).clip(0, classes - 1) + offsets
            counts += np.bincount(labels[~np.isnan(labels)].astype(np.intp), minlength=len(counts))
        return np.asarray(counts / self.counts[columns].repeat(classes))

    @np.errstate(over="ignore")
    def within(self, model: Graph, low: float, high: float) -> bool:
        """Whether the networks see only values in [low, high]."""
        seen = np.array([self.least, self.most])
        if model.scaler or model.n_covariates:
            seen = (model.row_scaler.apply(self.ends) if model.row_scaler else self.ends)[
                :, : self.d
            ]
        seen = seen.astype(model.dtype)
        return bool(seen.min() >= low and seen.max() <= high)

    def require_values(self) -> None:
        for at in np.flatnonzero(self.counts == 0)[:1].tolist():
            at = self.steps.order[at] if self.steps else at
            label = repr(self.rows.names[at]) if self.rows.names else at
            raise ValueError(f"column {label} of {self.rows.name} has no value to learn from")

    def require_support(self, model: Graph) -> None:
        """Raises for the first cell that the likelihood cannot have, or cannot do without."""
        limits = {
            (low, high, fraction == Flag.OUTSIDE) for _, low, high, fraction, *_ in model.supports
        }
        if any(whole or not self.within(model, low, high) for low, high, whole in limits):
            for start, block in self.rows.blocks():
                model.require_support(block, self.rows.name, start)
        if model.indispensable[model.order[self.gaps]].any():
            for start, block in self.rows.blocks():
                needed, advice = (
                    np.where(model.indispensable, block, 0),
                    ", so its total is unknown",
                )
                require_finite(needed, self.rows.name, start, advice)
