"""What every file format provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vaeber.data import Array
from vaeber.data.frames import Kind

MAX_COLUMNS = 2**20
ROW_NAME = "row_name"
# How R, pandas and readr label the column of row names, directly or after a round trip.
_ROW_NAME_LABEL = re.compile(r"|Unnamed: 0(\.\d+)?|\.\.\.1|__index_level_0__")


class Source(ABC):
    """One file as a table. Its errors name the row and the column, and leave the file to callers.

    Attributes:
        n: The number of rows, where the format states it.
        labels: A name for each column: the file's if `named`, else "column0", "column1", ...
        row_names: Columns that label the rows and are never features.
        row_shape: Of an array's rows.
        units: The cells of a row under the header that is passed over.
        empty_rows_skipped: By the last `read`.
    """

    def __init__(self, path: Path, n: int | None, columns: int | Sequence[str]) -> None:
        self.path, self.n, self.named = path, n, not isinstance(columns, int)
        width = columns if isinstance(columns, int) else len(columns)
        if width > MAX_COLUMNS:
            raise ValueError(f"its rows are too long: the limit is {MAX_COLUMNS:,} values")
        given = [""] * width if isinstance(columns, int) else columns
        self.labels = [label or place_name(index) for index, label in enumerate(given)]
        labelled = (i for i, label in enumerate(given if self.named else ()) if label or not i)
        self.row_names = {index for index in labelled if _ROW_NAME_LABEL.fullmatch(given[index])}
        if self.row_names:
            self.labels[min(self.row_names)] = ROW_NAME
        self.empty_rows_skipped, self.row_shape = 0, tuple[int, ...]()
        self.units: Sequence[str] = ()

    def kind(self, place: int) -> Kind:
        """By the column's type. Text may still spell numbers."""
        return "numbers"

    def check_ids(self, ids: list[int]) -> None:  # noqa: B027
        """Raises for a column that no output could hold."""

    def are_boolean(self, features: list[int]) -> bool:
        """Whether they are by type, though a block with a null comes as floats."""
        return False

    @abstractmethod
    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        """At most `most` rows at a time: a matrix of `features`, and Arrow arrays of `ids`."""


def place_name(index: int) -> str:
    """The name of a column that has none."""
    return f"column{index}"


def cell(row: int, label: str) -> str:
    """The words that place a cell."""
    return f"row {row} (counting from 0), column {label!r}"
