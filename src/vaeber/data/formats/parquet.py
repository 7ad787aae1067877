"""Parquet files, read a batch at a time by PyArrow."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vaeber.data import Array
from vaeber.data.files import arrow_file
from vaeber.data.formats.folder import Keys
from vaeber.data.formats.numbers import NumberReader
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import MAX_COLUMNS, Source, cell
from vaeber.data.frames import Kind, arrow_kind
from vaeber.data.labels import name_key
from vaeber.data.tables import are_boolean, in_own_type

_SAMPLE_ROWS = 64
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
_STRINGS = (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
_LISTS = (pa.types.is_fixed_size_list, pa.types.is_list, pa.types.is_large_list)
_TEXT = (*_STRINGS, pa.types.is_decimal, pa.types.is_dictionary)


class ParquetSource(Source):
    def __init__(
        self, path: Path, options: ReadOptions, keys: Keys, features: Sequence[str]
    ) -> None:
        self.path, self._options = path, options
        whole = set(map(name_key, [*options.ids, *options.ignore]))
        with self._open() as file:
            self._schema = file.schema_arrow
            self._keys = {key: keys[key] for key in keys if key not in self._schema.names}
            for key in self._keys:
                self._schema = self._schema.append(pa.field(key, pa.string()))
            self._widths = {
                field.name: _width(file, field, features and [*features, *options.ignore])
                for field in self._schema
                if name_key(field.name) not in whole
            }
            # The field of each column, and its place in that field's lists.
            self._columns = [
                (field, place)
                for field in self._schema
                for place in range(self._widths.get(field.name, 0)) or [None]
            ]
            labels = [f.name if at is None else f"{f.name}[{at}]" for f, at in self._columns]
            super().__init__(path, file.metadata.num_rows, labels)
        index = (self._schema.pandas_metadata or {}).get("index_columns", [])
        self.row_names |= {i for i, name in enumerate(labels) if name in index}

    def kind(self, place: int) -> Kind:
        field, at = self._columns[place]
        return arrow_kind(field.type) if at is None else "numbers"

    def check_ids(self, ids: list[int]) -> None:
        for _, columns in islice(self.read([], ids, _SAMPLE_ROWS), 1 if ids else 0):
            for index, column in zip(ids, columns, strict=True):
                _as_text(column, self.labels[index])

    def are_boolean(self, features: list[int]) -> bool:
        return are_boolean(self._columns[index][0].type for index in features)

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        columns = [self._columns[index] for index in features]
        types = [field.type if at is None else field.type.value_type for field, at in columns]
        for (field, _), kind in zip(columns, types, strict=True):
            if not any(test(kind) for test in _NUMERIC + _TEXT):
                raise ValueError(
                    f"column {field.name!r} has type {field.type}, not numbers: "
                    "name it with `ids` or `ignore`"
                )
        dtype = np.float32 if all(kind == pa.float32() for kind in types) else np.float64
        numbers, first_row = NumberReader(self._options), 0
        passed = [self._columns[index][0].name for index in ids]
        names = list(dict.fromkeys([field.name for field, _ in columns] + passed))
        lists = {field.name: self._widths[field.name] for field, at in columns if at is not None}
        stored = [name for name in names if name not in self._keys]
        with self._open() as file:
            for batch in file.iter_batches(most, columns=stored, use_threads=False):
                for key, value in self._keys.items():
                    cells = pa.repeat(pa.scalar(value, pa.string()), batch.num_rows)
                    batch = batch.append_column(key, cells)
                x = np.empty((len(columns), batch.num_rows), dtype)
                spread = {n: _spread(batch.column(n), n, k, first_row) for n, k in lists.items()}
                for values, (field, at) in zip(x, columns, strict=True):
                    if at is None:
                        values[:] = _values(
                            batch.column(field.name), field.name, numbers, first_row
                        )
                    else:
                        values[:] = spread[field.name][:, at]
                yield in_own_type(x.T, types), [_id(batch.column(name), name) for name in passed]
                first_row += batch.num_rows

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # Without a buffer, PyArrow loads a whole row group, which can be the whole file.
        with arrow_file(self.path) as file:
            yield pq.ParquetFile(
                file, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
            )


def _width(file: Any, field: Any, features: Sequence[str]) -> int:
    """The length of a column's first lists of numbers, or 0 to leave it whole."""
    kind = field.type
    if not (any(t(kind) for t in _LISTS) and any(t(kind.value_type) for t in _NUMERIC)):
        return 0
    element = re.compile(re.escape(name_key(field.name)) + r"\[(\d+)\]")
    places = (int(found[1]) for name in features if (found := element.fullmatch(name_key(name))))
    named = 1 + max(places, default=-1)
    if features and not named:
        return 0
    lengths = {kind.list_size} if pa.types.is_fixed_size_list(kind) else set()
    for batch in () if lengths else file.iter_batches(_SAMPLE_ROWS, columns=[field.name]):
        if lengths := set(pc.list_value_length(batch.column(0)).drop_null().to_pylist()):
            break
    length, *others = lengths or [named]
    if features and length > named:
        raise ValueError(f"column {field.name!r} has lists of {length} values, not of {named}")
    return 0 if others else min(int(length), MAX_COLUMNS + 1)


def _spread(column: Any, name: str, width: int, first_row: int) -> Array:
    """Lists as the rows of a matrix. A null list is a row of missing values."""
    lengths = np.asarray(pc.list_value_length(column).fill_null(width))
    for row in np.flatnonzero(lengths != width)[:1]:
        raise ValueError(f"{cell(first_row + row, name)} has {lengths[row]} values, not {width}")
    cells = np.asarray(column.flatten().cast(pa.float64(), safe=False)).reshape(-1, width)
    rows = np.full((len(column), width), np.nan)
    rows[np.asarray(column.is_valid())] = cells
    return rows


def _values(column: Any, name: str, numbers: NumberReader, first_row: int) -> Array:
    if pa.types.is_decimal(column.type):  # through text, they round correctly
        return np.asarray(column.cast(pa.string()).cast(pa.float64()))
    if any(test(column.type) for test in _TEXT):
        return numbers.read([column.cast(pa.string())], [name], first_row)[:, 0]
    if column.type != pa.float32():
        column = column.cast(pa.float64(), safe=False)
    return np.asarray(column)


def _id(column: Any, name: str) -> Any:
    """Numbers and times keep their type. Anything else must be text, so every output holds it."""
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    stored = getattr(column, "storage", column)  # not every writer marks a UUID as one
    if stored.type == pa.binary(16):
        return pa.array([cell and str(UUID(bytes=cell)) for cell in stored.to_pylist()], "string")
    return _as_text(column, name)


def _as_text(column: Any, name: str) -> Any:
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ValueError(f"column {name!r} has type {column.type}, which is no id") from None
