"""What `fit` found in the columns of a table, as a model stores it."""

from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, Floats, Names, checks
from vaeber.data.text import Vocabulary, level_key

MAX_DECIMALS = 6


class Column(NamedTuple):
    name: str
    family: str
    """The name of a likelihood, or "lognormal"."""
    levels: tuple[str, ...] = ()
    """Of text. An array holds each as its place here."""
    decimals: int | None = None
    """That its values were written with, if they were rounded."""
    least: float | None = None
    """If it had no negative value: a made-up one that is below this becomes 0."""

    def spelled(self, values: Array) -> Array:
        """Places as their levels, with None for any other value. Numbers stay as they are."""
        if not self.levels:
            return values
        known = np.isin(places := np.rint(values), np.arange(len(self.levels)))
        return np.array([*self.levels, None], object)[np.where(known, places, -1).astype(np.intp)]


class Schema(NamedTuple):
    columns: tuple[Column, ...]
    """The model's features, in order."""
    set_aside: dict[str, str]
    """Each other column, with the reason."""

    def vocabularies(self) -> dict[int, Vocabulary]:
        """By the place of each column of text."""
        return {at: Vocabulary(c.levels) for at, c in enumerate(self.columns) if c.levels}

    def spelled(self, rows: Array) -> dict[str, Array]:
        """An array's columns by name, with categories as text. A data frame can be made of it."""
        return {c.name: c.spelled(cells) for c, cells in zip(self.columns, rows.T, strict=True)}

    def tidied(self, rows: Array) -> Floats:
        """Made-up values, with the signs and decimals of their columns."""
        rows = rows.astype(np.float64)
        for column, cells in zip(self.columns, rows.T, strict=True):
            if column.decimals is not None:
                cells[:] = cells.round(column.decimals) + 0.0  # which turns -0 into 0
            if column.least is not None:
                cells[cells < column.least] = 0
        return rows

    def fitted(self, names: Names, highest: Floats) -> "Schema":
        """For a model whose features have these names and highest values, if it suits that."""
        if names is None or len(names) != len(self.columns):
            raise ValueError("a model needs a feature name for each column of its schema")
        for (name, _, levels, *_), most in zip(self.columns, highest.tolist(), strict=True):
            if levels and not len(levels) == len(set(map(level_key, levels))) == most + 1:
                raise ValueError(f"the levels of {name!r} do not fit the model")
        renamed = (column._replace(name=n) for column, n in zip(self.columns, names, strict=True))
        return self._replace(columns=tuple(renamed))

    def plain(self) -> dict[str, Any]:
        return {"columns": [c._asdict() for c in self.columns], "set_aside": self.set_aside}

    @classmethod
    def read(cls, plain: Any) -> "Schema":
        """From `plain`, as a file gives it."""
        columns = [Column(**own | {"levels": tuple(own["levels"])}) for own in plain["columns"]]
        for name, family, levels, decimals, least in columns:
            if not (decimals is None or (type(decimals) is int and 0 <= decimals <= MAX_DECIMALS)):
                raise ValueError(f"decimals must be a whole number up to {MAX_DECIMALS}")
            checks.non_negative(0 if least is None else least, "least")
            if not all(isinstance(text, str) for text in (name, family, *levels)):
                raise ValueError("a column's name, family and levels must be text")
        return cls(tuple(columns), {name: str(why) for name, why in plain["set_aside"].items()})
