"""Random access to the training rows where they lie, so that no large input is copied."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vaeber.data import Array, Floats, Names
from vaeber.data.coding import Coding
from vaeber.data.covariates import with_covariates
from vaeber.data.images import flattened
from vaeber.data.input_steps import Preparer
from vaeber.data.tables import Table, is_sparse, tables
from vaeber.estimate.driver import given_covariates, tables_with_covariates
from vaeber.model.graph import Graph

_BLOCK_CELLS, _GATHERED_CELLS = 2**17, 2**21
_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_ROWS = 20_000, 2**18, 100


@dataclass(slots=True)
class Rows(Table):
    """A table that takes row numbers. Its `array` also holds the rows that `gaps` leaves out."""

    gaps: Array | tuple[()] = ()
    """As in `Schedule`."""
    coding: Coding | None = None
    """That read it, if it came from a table with named columns."""

    def blocks(self, most: int | None = None) -> Iterator[tuple[int, Array]]:
        """C-contiguous, and cut alike for any container."""
        size = min(most or self.n, max(1, _BLOCK_CELLS // self.d))
        for start in range(0, self.n, size):
            rows = slice(start, min(start + size, self.n))
            yield start, np.ascontiguousarray(self.take(np.r_[rows] if len(self.gaps) else rows))

    def only(self, numbers: Array) -> "Rows":
        return replace(self, n=len(numbers), take=lambda at: self.take(numbers[at]), array=None)

    def without(self, held: Array) -> "Rows":
        """All but these rows, whose numbers rise."""
        kept_before = held - np.arange(len(held))

        def take(rows: Array) -> Array:
            return self.take(rows + np.searchsorted(kept_before, rows, side="right"))

        return (
            replace(self, n=self.n - len(held), take=take, gaps=kept_before) if len(held) else self
        )

    def sample(self) -> Floats:
        """In order: all rows, or as many as robust statistics need."""
        count = min(self.n, _SAMPLE_ROWS, max(_FEWEST_ROWS, _SAMPLE_CELLS // self.d))
        numbers = np.sort(np.random.default_rng(0).choice(self.n, count, replace=False))
        return self.take(numbers).astype(np.float64, copy=False)

    def gathered(self) -> "Rows":
        """As one array, from which the backend can pick rows by itself, if they are few."""
        if self.array is not None or self.n * self.d > _GATHERED_CELLS:
            return self
        array = np.ascontiguousarray(self.whole())
        return replace(self, take=array.__getitem__, array=array)


def as_rows(
    x: Any,
    name: str,
    d: int | None = None,
    names: Names = None,
    prepare: Preparer | None = None,
    without: Names = None,
    coding: Coding | None = None,
) -> Rows:
    """Arrays and sparse matrices stay where they are. Frames and chunks become one array.

    Rows are prepared as they are taken, and a `Rows` counts as prepared already. Unless `names`
    picks the columns, those in `without` are dropped.
    """
    if isinstance(x, Rows):
        return x
    raw = _raw_rows(x, name, d, names, coding)
    if names is None and raw.names and without and {*raw.names} & {*without}:
        kept = [at for at, label in enumerate(raw.names) if label not in without]
        array, labels = raw.whole()[:, kept], tuple(raw.names[at] for at in kept)
        own = raw.coding and raw.coding.narrowed(kept)
        raw = Rows(name, raw.n, len(kept), array.__getitem__, array, labels, coding=own)
    if prepare is None:
        return raw
    for _, block in raw.blocks():
        prepare(block)
    prepare.finish()
    return raw.mapped(prepare.apply)


def model_rows(model: Graph, x: Any, name: str, covariates: Any) -> Rows:
    """The prepared rows for a model that exists, with its covariates."""
    x, given = flattened(x, name, model.row_shape), given_covariates(model, covariates)
    if model.n_covariates and given is None:
        chunks = (table for _, table in tables_with_covariates(model, x, name))
        return as_rows(chunks, name, prepare=model.preparer(name))
    rows = as_rows(
        x, name, model.n_features, model.feature_names, model.preparer(name), None, model.coding
    )
    return beside(rows, given)


def beside(rows: Rows, covariates: Table | None) -> Rows:
    if covariates is None:
        return rows
    ((_, table),) = with_covariates(iter([(0, rows)]), covariates, rows.shape)
    return Rows(rows.name, table.n, table.d, table.take, None, rows.names, coding=rows.coding)


def _raw_rows(
    value: object, name: str, width: int | None, columns: Names, coding: Coding | None
) -> Rows:
    parts = []
    for _, table in tables(value, name, width, columns, coding):
        if isinstance(value, (np.ndarray, Table)) or is_sparse(value):
            return Rows(name, table.n, table.d, table.take, table.array)
        # A reader may refill one buffer for every chunk.
        parts.append(table.whole().copy() if hasattr(value, "__next__") else table.whole())
    array = parts[0] if len(parts) == 1 else np.concatenate(parts)
    own = coding if coding and coding.settled else None
    return Rows(name, len(array), table.d, array.__getitem__, array, table.names, coding=own)
