"""Covariates, which travel as the last columns of their rows."""

from typing import Any

import numpy as np

from vaeber.data import Array, Names
from vaeber.data.images import flattened
from vaeber.data.tables import Table, Tables, array_table, as_table


def covariate_table(covariates: Any, width: int | None = None, names: Names = None) -> Table:
    """In memory. A flat value has one covariate for each row, or is one row of `width`."""
    covariates = np.reshape(covariates, 1) if np.isscalar(covariates) else covariates
    is_series = len(getattr(covariates, "shape", ())) == 1 and width in (None, 1)
    label = own if is_series and isinstance(own := getattr(covariates, "name", None), str) else None
    if label and names and label != names[0]:
        raise ValueError(f"covariates is named {label!r}, but the model takes {names[0]!r}")
    names = None if width == 1 == np.ndim(covariates) else names
    table = as_table(flattened(covariates, "covariates"), "covariates", width, names)
    if width not in (None, table.d) or not table.d:
        raise ValueError(f"covariates must have {width or 'some'} columns, got shape {table.shape}")
    return array_table(table.whole(), "covariates", (label,) if label else table.names)


def joined(table: Table, covariates: Array) -> Table:
    def take(rows: Any) -> Array:
        x, others = table.take(rows), covariates[rows]
        with np.errstate(over="ignore"):  # a few labels must not widen all of x
            narrow = others.astype(np.float32)
        return np.hstack([x, narrow if np.array_equal(narrow, others) else others])

    return Table(table.name, table.n, table.d + covariates.shape[1], take, names=table.names)


def with_covariates(tables: Tables, covariates: Table, shape: Any) -> Tables:
    """With the `shape` of all of x, a mismatch is refused before any work."""
    if len(shape) == 2 and shape[0] != covariates.n:
        raise _unequal_rows(shape[0], covariates.n)
    end, values = 0, covariates.whole()
    for first, table in tables:
        if (end := first + table.n) > covariates.n:
            break
        yield first, joined(table, values[first:end])
    if end != covariates.n:
        raise _unequal_rows(f"{end}{' or more' * (end > covariates.n)}", covariates.n)


def _unequal_rows(rows: object, covariates: int) -> ValueError:
    return ValueError(f"x has {rows} rows, but covariates has {covariates}")
