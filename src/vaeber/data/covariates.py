"""Covariates, which travel as the last columns of their rows."""

from typing import Any

import numpy as np

from vaeber.data import Array, Names
from vaeber.data.images import flattened
from vaeber.data.tables import Table, Tables, array_table, as_table


def covariate_table(covariates: Any, width: int | None = None, names: Names = None) -> Table:
    """In memory. A flat value has one covariate for each row, or is one row of `width`."""
    if names is not None and len(names) == 1 and np.ndim(covariates) == 1:
        names = None
    table = as_table(flattened(covariates, "covariates"), "covariates", width, names)
    if width not in (None, table.d) or not table.d:
        raise ValueError(f"covariates must have {width or 'some'} columns, got shape {table.shape}")
    label = getattr(covariates, "name", None)
    own = (label,) if isinstance(label, str) and table.d == 1 else table.names
    return array_table(table.whole(), "covariates", own)


def joined(table: Table, covariates: Array) -> Table:
    def take(rows: Any) -> Array:
        return np.hstack([table.take(rows), covariates[rows]])

    return Table(table.name, table.n, table.d + covariates.shape[1], take, names=table.names)


def with_covariates(tables: Tables, covariates: Table) -> Tables:
    end, values = 0, covariates.whole()
    for first, table in tables:
        if (end := first + table.n) > covariates.n:
            break
        yield first, joined(table, values[first:end])
    if end != covariates.n:
        count = f"{end}{' or more' * (end > covariates.n and first > 0)}"
        raise ValueError(f"x has {count} rows, but covariates has {covariates.n}")
