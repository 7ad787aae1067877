"""What differs between the tables of pandas, Polars and Arrow, and a matrix of objects."""

import datetime
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from numbers import Number
from typing import Any, Literal, TypeAlias

import numpy as np

from vaeber.data import Array
from vaeber.data.arrays import is_instance
from vaeber.data.text import Words

Kind: TypeAlias = Literal["numbers", "text", "times", "neither numbers nor text"]
OTHER: Kind = "neither numbers nor text"
Filled: TypeAlias = dict[int, tuple[Array, Array]]
"""For some columns, the numbers of some rows and their new values."""

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_PANDAS_KINDS: dict[str, Kind] = {"M": "times", "m": "times", "U": "text"}
_PANDAS_KINDS |= dict.fromkeys("fiub", "numbers")
_TENSOR_TYPES = {"float", "double", "int8", "int16", "int32", "int64", "uint8", "uint16"}
_LOOKED_AT = 1000  # cells of a column of objects


class Frame(ABC):
    def __init__(self, data: Any) -> None:
        self.data = data

    @cached_property
    def labels(self) -> list[Any]:
        return list(self.data.columns)

    @cached_property
    def types(self) -> Sequence[Any]:
        return list(self.data.dtypes)

    def picked(self, places: list[int]) -> "Frame":
        labels = self.labels
        return type(self)(self.data.select([labels[at] for at in places]))

    def _require_numbers(self, name: str) -> None:
        for at, (label, dtype) in enumerate(zip(self.labels, self.types, strict=True)):
            if self.kind(at) != "numbers":
                raise _not_numeric(name, label, dtype)

    @abstractmethod
    def kind(self, place: int) -> Kind: ...

    @abstractmethod
    def numbers(self, rows: slice, name: str) -> Any:
        """A matrix. Raises for a column whose type holds no numbers."""

    @abstractmethod
    def words(self, place: int, rows: slice) -> Words: ...

    @abstractmethod
    def replaced(self, columns: Filled) -> Any:
        """A copy of the data. A column keeps its type if that can hold its new values."""


def frame_of(value: Any) -> Frame | None:
    if is_instance(value, "pandas", "DataFrame"):
        return _Pandas(value)
    if is_instance(value, "polars", "DataFrame"):
        return _Polars(value)
    return _Arrow(value) if is_instance(value, "pyarrow", "Table", "RecordBatch") else None


class _Pandas(Frame):
    def picked(self, places: list[int]) -> Frame:
        return _Pandas(self.data.iloc[:, places])

    def kind(self, place: int) -> Kind:
        column = self.data.iloc[:, place]
        if column.dtype.kind != "O":
            return _PANDAS_KINDS.get(column.dtype.kind, OTHER)
        kind = _kind_of(column.dropna().iloc[:_LOOKED_AT].tolist())
        return "text" if str(column.dtype) == "category" and kind != "times" else kind

    def numbers(self, rows: slice, name: str) -> Any:
        if all(dtype.kind in "fiub" for dtype in set(self.types)):
            return self.data.iloc[rows].to_numpy(np.float64, na_value=np.nan)
        for at, (label, dtype) in enumerate(self.data.dtypes.items()):
            if dtype.kind not in "fiub" and str(dtype) != "object" and self.kind(at) != "numbers":
                raise _not_numeric(name, label, dtype)
        return self.data.iloc[rows].to_numpy(object)

    def words(self, place: int, rows: slice) -> Words:
        places, distinct = self.data.iloc[rows, place].factorize()
        return Words(distinct.tolist(), places)

    def replaced(self, columns: Filled) -> Any:
        frame = self.data.copy()
        for at, (rows, values) in columns.items():
            column = frame.iloc[:, at].copy()
            if str(column.dtype) == "category":
                new = sorted({*values} - {*column.cat.categories})
                column = column.cat.add_categories(new) if new else column
            elif column.dtype.kind != "O" and values.dtype != object:
                own = getattr(column.dtype, "numpy_dtype", column.dtype)
                fits = own.kind == "f" or (values.astype(own) == values).all()
                column, values = (
                    (column, values.astype(own)) if fits else (column.astype(float), values)
                )
            elif self.kind(at) != "text":
                column = column.astype(object)
            column.iloc[rows] = values
            frame.isetitem(at, column)
        return frame


class _Polars(Frame):
    def kind(self, place: int) -> Kind:
        dtype = self.types[place]
        if dtype.is_numeric() or dtype.to_python() in (bool, type(None)):
            return "numbers"
        other: Kind = "text" if dtype.to_python() is str else OTHER
        return "times" if dtype.is_temporal() else other

    def numbers(self, rows: slice, name: str) -> Any:
        polars, part = sys.modules["polars"], self.data[rows]
        classes: set[Any] = set(map(type, self.types))
        if classes in ({polars.Float32}, {polars.Float64}):
            return part.to_numpy()
        if not all(each.is_numeric() for each in classes):
            self._require_numbers(name)
        return part.cast(polars.Float64).to_numpy()

    def words(self, place: int, rows: slice) -> Words:
        polars = sys.modules["polars"]
        column = self.data.to_series(place)[rows].cast(polars.String)
        distinct = column.drop_nulls().unique(maintain_order=True)
        places = column.cast(polars.Enum(distinct)).to_physical().cast(polars.Int64).fill_null(-1)
        return Words(distinct.to_list(), places.to_numpy())

    def replaced(self, columns: Filled) -> Any:
        polars, made = sys.modules["polars"], []
        for at, (rows, values) in columns.items():
            column, text = self.data.to_series(at), values.dtype == object
            wide = column.cast(polars.String if text else polars.Float64).clone()
            wide.scatter(rows, list(map(str, values)) if text else values)
            same = wide.cast(column.dtype, strict=False)
            made.append(
                same if column.dtype.is_float() or same.cast(wide.dtype).equals(wide) else wide
            )
        return self.data.with_columns(made)


class _Arrow(Frame):
    @cached_property
    def labels(self) -> list[Any]:
        return list(self.data.column_names)

    @cached_property
    def types(self) -> Sequence[Any]:
        return list(self.data.schema.types)

    def kind(self, place: int) -> Kind:
        return arrow_kind(self.data.schema.field(place).type)

    def numbers(self, rows: slice, name: str) -> Any:
        distinct, part = set(self.types), self.data[rows]
        if any(arrow_kind(dtype) != "numbers" for dtype in distinct):
            self._require_numbers(name)
        batches = part.combine_chunks().to_batches() if hasattr(part, "to_batches") else [part]
        if len(batches) == 1 and distinct and _TENSOR_TYPES.issuperset(map(str, distinct)):
            return batches[0].to_tensor(null_to_nan=True, row_major=False).to_numpy()
        return np.stack([np.asarray(c.cast("float64", safe=False)) for c in part.columns]).T

    def words(self, place: int, rows: slice) -> Words:
        return arrow_words(self.data.column(place)[rows])

    def replaced(self, columns: Filled) -> Any:
        pa, table = sys.modules["pyarrow"], self.data
        for at, (rows, values) in columns.items():
            column, text = table.column(at), values.dtype == object
            cells = np.array(column.cast("string" if text else "float64", safe=False))
            cells[rows] = list(map(str, values)) if text else values
            wide = pa.array(cells, from_pandas=True)
            with suppress(pa.ArrowException):
                wide = wide.cast(column.type)
            table = table.set_column(at, table.column_names[at], wide)
        return table


class Objects(Frame):
    """Rows that hold text, and have no labels."""

    @cached_property
    def labels(self) -> list[Any]:
        return list(range(self.data.shape[1]))

    @cached_property
    def types(self) -> Sequence[Any]:
        return [self.data.dtype]

    def picked(self, places: list[int]) -> Frame:
        return Objects(self.data[:, places])

    def kind(self, place: int) -> Kind:
        return _kind_of(self.data[:_LOOKED_AT, place])

    def numbers(self, rows: slice, name: str) -> Any:
        return self.data[rows]

    def words(self, place: int, rows: slice) -> Words:
        distinct, places = np.unique(self.data[rows, place].astype(str), return_inverse=True)
        return Words(distinct.tolist(), places)

    def replaced(self, columns: Filled) -> Any:
        cells = self.data.copy()
        for at, (rows, values) in columns.items():
            cells[rows, at] = values
        return cells


def arrow_kind(dtype: Any) -> Kind:
    types = sys.modules["pyarrow"].types
    dtype, coded = (dtype.value_type, True) if types.is_dictionary(dtype) else (dtype, False)
    numeric = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal, types.is_null
    if any(test(dtype) for test in numeric):
        return "text" if coded else "numbers"
    if any(test(dtype) for test in (types.is_string, types.is_large_string, types.is_string_view)):
        return "text"
    return "times" if types.is_temporal(dtype) else OTHER


def arrow_words(column: Any) -> Words:
    column = column.cast("string")
    coded = (column.combine_chunks() if hasattr(column, "chunks") else column).dictionary_encode()
    return Words(coded.dictionary.to_pylist(), np.asarray(coded.indices.fill_null(-1)))


def _kind_of(cells: Any) -> Kind:
    """That of most of them, so that a stray word among numbers is an error."""
    if not len(cells):
        return "numbers"
    kinds: dict[Kind, Any] = {"times": _TIMES, "text": str, "numbers": (Number, np.bool_)}
    for kind, types in kinds.items():
        if 2 * sum(isinstance(cell, types) for cell in cells) >= len(cells) + (kind == "text"):
            return kind
    return OTHER


def _not_numeric(name: str, column: object, dtype: object) -> TypeError:
    return TypeError(f"{name} must hold real numbers, but column {column!r} has type {dtype}")
