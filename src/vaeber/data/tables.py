"""Rows of numbers from any container, read a block at a time so that no input is copied whole."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self, TypeAlias

import numpy as np

from vaeber.data import Array, Names
from vaeber.data.arrays import copied_rows, is_instance, is_readable, readable, real_array, widen
from vaeber.data.coding import Coding
from vaeber.data.frames import Frame, Objects, frame_of
from vaeber.data.labels import names_of, places, row_in_order

_BLOCK_CELLS = 2**20
# Rows of one such type keep it in any container, because input steps depend on it.
_KEPT_TYPES = {"?": re.compile("(?i)bool"), "f": re.compile(r"(?i)float32|^float(\[|$)|f4$")}


@dataclass(slots=True)
class Table:
    """An n x d matrix, which errors call `name`."""

    name: str
    n: int
    d: int
    take: Callable[[Any], Array]
    """Gives a slice of rows as the backends take them. All but frames take row numbers too."""
    array: Array | None = None
    """The whole matrix, where it needs no conversion."""
    names: tuple[str, ...] | None = None
    boolean: bool = False
    """Its columns are, though a block with a null comes as floats."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.d

    def blocks(self, most: int | None = None) -> Iterable[tuple[int, Array]]:
        """Consecutive blocks of at most `most` rows, each with the number of its first row."""
        size = most or self.n
        if self.array is None:
            size = min(size, _block_rows(self.d))
        elif size >= self.n:
            return [(0, self.array)]
        return ((a, self.take(slice(a, min(a + size, self.n)))) for a in range(0, self.n, size))

    def mapped(self, change: Callable[[Array], Array]) -> Self:
        return replace(self, take=lambda rows: change(self.take(rows)), array=None)

    def whole(self) -> Array:
        return self.take(slice(0, self.n)) if self.array is None else self.array


Tables: TypeAlias = Iterator[tuple[int, Table]]
"""Consecutive tables, each with the number of its first row."""


def array_table(array: Array, name: str, names: tuple[str, ...] | None = None) -> Table:
    """A matrix of real numbers, which is read in place if the backends can read its dtype."""
    n, d = array.shape
    if is_readable(array):
        return Table(name, n, d, array.__getitem__, array, names)
    return Table(name, n, d, lambda at: in_own_type(widen(array[at]), [array.dtype]), None, names)


def as_table(
    value: Any,
    name: str,
    width: int | None = None,
    columns: Names = None,
    first_row: int = 0,
    coding: Coding | None = None,
) -> Table:
    """`value` as a Table. A flat value is one column, or one row if it has `width` > 1 entries.

    Whatever has labels is narrowed to `columns`, in their order. Text needs a `coding`.
    """
    if type(value) is np.ndarray and value.ndim == 2 and is_readable(value):
        return array_table(value, name)
    columns = columns or (() if width else columns)
    if isinstance(value, (list, tuple)):
        if columns is not None:
            value = row_in_order(value, columns, name)
            if not {list, tuple, float, int}.issuperset(map(type, value)):
                value = [row_in_order(row, columns, name) for row in value]
    elif not isinstance(value, np.ndarray):
        if is_instance(value, "pandas", "Series") and _is_row(value, width, columns):
            value = value.to_frame().T
        table = _from_container(value, name, columns, first_row, coding)
        if table is not None:
            return table
    if coding and coding.vocabularies and (frame := with_text(value)):
        return _from_frame(frame, name, None, first_row, coding)
    array = real_array(value, name, first_row)
    if array.ndim == 1:
        array = array[None] if len(array) == width else array[:, None]
    elif array.ndim != 2:
        advice = "; flatten each row with .reshape(n, -1)" if array.ndim else ""
        raise ValueError(f"{name} must have one or two dimensions, got shape {array.shape}{advice}")
    return array_table(array, name)


def tables(
    value: Any,
    name: str,
    width: int | None = None,
    columns: Names = None,
    coding: Coding | None = None,
) -> Tables:
    """The non-empty tables of `value`: one for each chunk of an iterator, and else just one."""
    if hasattr(value, "__next__"):
        return _tables(value, name, width, columns, coding)
    table = as_table(value, name, width, columns, 0, coding)
    usable = table.n and table.d and width in (None, table.d)
    return iter([(0, table)]) if usable else _tables(iter([table]), name, width, columns, None)


def _tables(
    value: Any, name: str, width: int | None, columns: Any, coding: Coding | None
) -> Tables:
    first_row = 0
    columns = columns or (() if width else None)
    shape, names = (0, 0), columns
    for chunk in _chunks(value, name, columns):
        # The first chunk's names order later chunks. One with more columns is refused below.
        wider = names is not columns and getattr(chunk, "shape", shape)[1:] > shape[1:]
        table = as_table(chunk, name, width, None if wider else names, first_row, coding)
        if not first_row:
            shape, names = table.shape, columns or table.names or ()
            if table.n and table.d and width not in (None, table.d):
                raise ValueError(f"{name} must have {width} columns, got shape {shape}")
        elif table.n and table.d != shape[1]:
            raise ValueError(
                f"rows of {name} have unequal length: "
                f"row 0 has {shape[1]} columns and row {first_row} has {table.d}"
            )
        if table.n and table.d:
            yield first_row, table
            first_row += table.n
    if not first_row:
        raise ValueError(f"{name} is empty: its shape is {shape}")


def _block_rows(d: int) -> int:
    """A power of two, so that blocks end where native tasks do and sums keep their bits."""
    return max(32, _BLOCK_CELLS >> (d - 1).bit_length())


def _chunks(items: Iterator[Any], name: str, columns: Names) -> Iterator[Any]:
    """An iterator's own chunks, or its rows gathered into chunks."""
    for first in items:
        items = chain([first], items)
        nested = isinstance(first, (list, tuple)) and first and np.iterable(first[0])
        if len(getattr(first, "shape", ())) == 2 or (nested and not isinstance(first[0], str)):
            yield from items
            return
        rows = copied_rows((row_in_order(row, columns, name) for row in items), name)
        chunk = [next(rows)]
        size = _block_rows(max(16, np.size(chunk[0])))
        while chunk := [*chunk, *islice(rows, size - len(chunk))]:
            yield chunk
            chunk = []
        return


def _is_row(series: Any, width: int | None, columns: Names) -> bool:
    """A Series of a single feature is a column, unless its index names that feature."""
    if columns is not None and len(columns) == 1:
        counts = is_instance(series.index, "pandas", "RangeIndex") and series.index.start == 0
        return (
            str(series.name) != columns[0] and not counts and columns[0] in map(str, series.index)
        )
    return (width or 1) > 1


def _from_container(
    value: Any, name: str, columns: Names, first_row: int, coding: Coding | None
) -> Table | None:
    if isinstance(value, Table):
        return value
    if is_sparse(value) and value.ndim == 2:
        (n, d), csr = value.shape, value.tocsr()
        return Table(name, n, d, lambda rows: readable(real_array(csr[rows].toarray(), name)))
    if is_instance(value, "torch", "Tensor") and value.ndim == 2 and value.element_size() == 2:
        return Table(
            name, len(value), value.shape[1], lambda at: widen(real_array(value[at], name))
        )
    frame = frame_of(value)
    return _from_frame(frame, name, columns, first_row, coding) if frame else None


def _from_frame(frame: Frame, name: str, columns: Names, first_row: int, coding: Any) -> Table:
    labels = frame.labels
    names = names_of(labels, columns)
    if names != columns and (found := places(labels, columns, name)) is not None:
        names, frame = tuple(columns or ()), frame.picked(found)
    (n, d), types = frame.data.shape, frame.types
    if (
        coding
        and not (coding.settled or names)
        and any(frame.kind(at) != "numbers" for at in range(d))
    ):
        names = tuple(map(str, labels))  # text makes it a table, whatever its labels
    if coding and names and n:
        coding.settle(names, frame.kind)
    numeric = coding.numeric(d) if coding else range(d)
    numbers = frame if len(numeric) == d else frame.picked(list(numeric))

    def take(rows: slice) -> Array:
        first = first_row + rows.start
        if numbers is frame:
            return in_own_type(widen(real_array(frame.numbers(rows, name), name, first)), types)
        cells = np.full((len(range(n)[rows]), d), np.nan, order="F")
        if numeric:
            own = numbers.numbers(rows, name)
            cells = cells.astype(object) if own.dtype == object else cells
            cells[:, numeric] = own
            cells = widen(real_array(cells, name, first))  # which names a bad cell's own column
        for at, vocabulary in coding.vocabularies.items():
            if at < d and not vocabulary.full:
                cells[:, at] = vocabulary.codes(frame.words(at, rows))
        return cells

    return Table(name, n, d, take, names=names, boolean=numbers is frame and are_boolean(types))


def with_text(value: Any) -> Frame | None:
    """Nested lists or a matrix of objects, if some cell of the first rows is text."""
    if not isinstance(value, (list, tuple)) and getattr(value, "dtype", None) != np.dtype(object):
        return None
    cells = np.array(value, object, copy=None, ndmin=2)
    has_text = cells.ndim == 2 and any(isinstance(cell, str) for cell in cells[:100].flat)
    return Objects(cells) if has_text else None


def is_sparse(value: Any) -> bool:
    return is_instance(value, "scipy.sparse", "spmatrix", "sparray")


def are_boolean(types: Iterable[Any]) -> bool:
    return all(_KEPT_TYPES["?"].search(str(kind)) for kind in set(types))


def in_own_type(rows: Array, types: Iterable[Any]) -> Array:
    """Rows of floats as booleans or float32, if every column had that type and it holds them."""
    names = set(map(str, set(types)))
    for code, spelling in _KEPT_TYPES.items():
        if names and all(map(spelling.search, names)) and (code == "f" or not np.isnan(rows).any()):
            return rows.astype(code, copy=False)
    return rows
