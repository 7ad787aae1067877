"""What a model makes of a caller's rows before its networks see them, and which it cannot take."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.data.coding import Coding
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.data.schema import Schema
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.families import Family
from vaeber.model.layers import Scaler
from vaeber.model.ops import Node
from vaeber.model.terms import Support, Terms

_FOR_PREPARED_ROWS = "score prepared ones with model.with_input_steps(None)"


class Intake:
    """The side of a `Graph` that faces the rows. The graph sets these attributes."""

    nodes: tuple[Node, ...]
    widths: dict[str, int]
    feature_names: Sequence[str] | None
    covariate_names: Sequence[str] | None
    schema: Schema | None
    """What `fit` found in the columns of a table."""
    n_features: int
    n_covariates: int
    log_constant: float
    """The part of log p(x | z) that is the same for all rows, with the scaler's Jacobian."""
    cell_constants: Floats
    """Each column's share of that."""
    dtype: np.dtype[Any]
    input_steps: InputSteps | None
    column_steps: ColumnSteps | None
    scaler: Scaler | None
    terms: Terms

    @property
    def n_columns(self) -> int:
        return self.n_features + self.n_covariates

    @cached_property
    def widest_output(self) -> int:
        return max(self.n_features, *(self.widths[name] for name in self.terms.outputs))

    @cached_property
    def order(self) -> Array:
        """The caller's column behind each that the terms cover."""
        return self.column_steps.order if self.column_steps else np.arange(self.n_features)

    @cached_property
    def coding(self) -> Coding | None:
        """What reads its columns of text, if it has any."""
        vocabularies = self.schema and self.schema.vocabularies()
        return Coding(vocabularies) if vocabularies else None

    def by_column(self, values: Sequence[Any]) -> Array:
        """From a value for each term, one for each of the caller's columns."""
        return np.repeat(values, [term.width for term in self.terms])[np.argsort(self.order)]

    @cached_property
    def indispensable(self) -> Array:
        """The columns that cannot be left out: covariates, and those whose total is given."""
        totalled = [term.family.takes_total or "total" in self.widths for term in self.terms]
        return np.append(self.by_column(totalled), np.ones(self.n_covariates, bool))

    def lacking(self, x: Array, marginal: bool) -> Array:
        """The cells that keep their rows from being scored. An infinite one always does."""
        spared = np.isnan(x) & ~self.indispensable if marginal else False
        return np.asarray(~(np.isfinite(x) | spared))

    def usable(self, x: Array, marginal: bool) -> Array:
        return np.asarray(~self.lacking(x, marginal).any(axis=1))

    @cached_property
    def covariate_scaler(self) -> Scaler | None:
        own = {k: a for n in self.nodes if n.op == "covariates" for k, a in n.tensors.items()}
        return Scaler(own.get("shift", 0), own.get("scale", 1)) if len(own) > 1 else None

    @cached_property
    def row_scaler(self) -> Scaler | None:
        """That of x and that of the covariates, side by side."""
        if not self.n_covariates or not (self.scaler or self.covariate_scaler):
            return self.scaler
        shift, scale, d = np.zeros(self.n_columns), np.ones(self.n_columns), self.n_features
        for scaler, at in (self.scaler, slice(d)), (self.covariate_scaler, slice(d, None)):
            if scaler:
                shift[at], scale[at] = scaler.shift, scaler.scale
        return Scaler(shift, scale)

    @np.errstate(over="ignore")
    def scaled(self, x: Array) -> Array:
        """What the networks see and model of prepared rows."""
        return self.standardised(x).astype(self.dtype, copy=False)

    def standardised(self, x: Array) -> Array:
        """The same before it is rounded to the dtype. It has NaN in each gap."""
        x = self.column_steps.apply(x) if self.column_steps else x
        x = np.where(np.isinf(x), np.nan, x) if np.isinf(x).any() else x
        return self.row_scaler.apply(x) if self.row_scaler else x

    def row_constants(self, x: Array) -> Floats:
        """What takes the place of `log_constant` for each of these prepared rows."""
        gaps = np.isnan(self.standardised(x)[:, : self.n_features])
        factors = self.column_steps.log_factors(x) if self.column_steps else 0
        return np.asarray(self.log_constant - (gaps * self.cell_constants).sum(axis=1) + factors)

    def unscaled(self, x: Array) -> Array:
        x = self.scaler.invert(x) if self.scaler else x
        return self.column_steps.invert(x) if self.column_steps else x

    def context(self, scaled: Array) -> Array:
        """What the decoder reads of these rows. An engine's `decode` takes it after z."""
        x, covariates = scaled[:, : self.n_features], scaled[:, self.n_features : self.n_columns]
        if "total" not in self.widths:
            return covariates
        return np.column_stack([covariates, x.sum(axis=1, dtype=float)]).astype(self.dtype)

    @cached_property
    def labels(self) -> list[Support]:
        """Of the covariates that have classes, numbered among the covariates."""
        counts = [
            c for n in self.nodes if n.op == "covariates" for c in n.tensors["classes"].tolist()
        ]
        return [
            Support(slice(at, at + 1), 0, int(classes) - 1, Flag.OUTSIDE, "the model")
            for at, classes in enumerate(counts)
            if classes
        ]

    @cached_property
    def supports(self) -> list[Support]:
        """Of the columns of a row that cannot hold every number."""
        d, limited = self.n_features, (t for t in self.terms if t.family.support != Family.support)
        labels = (
            s._replace(columns=slice(d + s.columns.start, d + s.columns.stop)) for s in self.labels
        )
        return [*(term.support for term in limited), *labels]

    def screen(self, x: Array, marginal: Any = False) -> Array:
        """The flags that prepared rows get for their cells alone. `marginal` rows may have gaps."""
        scaled, flags = self.scaled(x), np.zeros(len(x), np.uint8)
        for support in self.supports:
            flags = flags | np.bitwise_or.reduce(support.flags(scaled), axis=1)
        if self.column_steps:
            flags[self.column_steps.outside(x).any(axis=1)] |= Flag.IMPOSSIBLE
        flags[flags & Flag.OUTSIDE > 0] = Flag.OUTSIDE
        flags[~(np.isfinite(x).all(axis=1) | marginal)] = Flag.MISSING
        return flags

    def require_support(self, x: Array, name: str, first_row: int) -> None:
        """Raises for the first cell that the model cannot have."""
        for row in np.flatnonzero(self.screen(x, True) == Flag.OUTSIDE)[:1].tolist():
            cells, first = x[row : row + 1], first_row + row
            after = " after the model's scaler" if self.scaler else ""
            for term in self.terms:
                support = term.support._replace(advice=after + term.family.advice)
                support.require(
                    cells, self.scaled(cells), name, first, self.feature_names, self.order
                )
            for label in self.labels:
                covariates = cells[:, self.n_features :]
                label.require(covariates, covariates, "covariates", first, self.covariate_names)

    def preparer(self, name: str, advice: str = _FOR_PREPARED_ROWS) -> Preparer | None:
        """What applies the input steps to one input, if there are any."""
        if self.input_steps is None:
            return None
        size = float(np.max(np.abs(self.scaler.shift) + self.scaler.scale)) if self.scaler else 1
        ceiling = self.input_steps.ceiling(size)
        return Preparer(self.input_steps, ceiling, name, advice, self.n_features)
