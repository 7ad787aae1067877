"""Parquet files, read a batch at a time by PyArrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vaeber.data import Array
from vaeber.data.files import arrow_file
from vaeber.data.formats.folder import Keys
from vaeber.data.formats.numbers import NumberReader
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import Source
from vaeber.data.tables import in_own_type

_SAMPLE_ROWS = 64
_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
_STRINGS = (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
_TEXT = (*_STRINGS, pa.types.is_decimal, pa.types.is_dictionary)


class ParquetSource(Source):
    def __init__(self, path: Path, options: ReadOptions, keys: Keys) -> None:
        self.path, self._decimal = path, options.decimal
        with self._open() as file:
            self._schema = file.schema_arrow
            self._keys = {key: keys[key] for key in keys if key not in self._schema.names}
            for key in self._keys:
                self._schema = self._schema.append(pa.field(key, pa.string()))
            super().__init__(path, file.metadata.num_rows, self._schema.names)
        index = (self._schema.pandas_metadata or {}).get("index_columns", [])
        self.row_names |= {i for i, name in enumerate(self._schema.names) if name in index}

    def check_ids(self, ids: list[int]) -> None:
        for _, columns in islice(self.read([], ids, _SAMPLE_ROWS), 1 if ids else 0):
            for index, column in zip(ids, columns, strict=True):
                _as_text(column, self.labels[index])

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        fields = [self._schema.field(index) for index in features]
        for field in fields:
            if not any(test(field.type) for test in _NUMERIC + _TEXT):
                raise ValueError(
                    f"column {field.name!r} has type {field.type}, not numbers: "
                    "name it with `ids` or `ignore`"
                )
        dtype = np.float32 if all(field.type == pa.float32() for field in fields) else np.float64
        numbers, first_row = NumberReader(self._decimal), 0
        passed = [self._schema.field(index).name for index in ids]
        names = list(dict.fromkeys([field.name for field in fields] + passed))
        stored = [name for name in names if name not in self._keys]
        with self._open() as file:
            for batch in file.iter_batches(most, columns=stored, use_threads=False):
                for key, value in self._keys.items():
                    cells = pa.repeat(pa.scalar(value, pa.string()), batch.num_rows)
                    batch = batch.append_column(key, cells)
                x = np.empty((len(fields), batch.num_rows), dtype)
                for values, field in zip(x, fields, strict=True):
                    values[:] = _values(batch.column(field.name), field.name, numbers, first_row)
                rows = in_own_type(x.T, (field.type for field in fields))
                yield rows, [_id(batch.column(name), name) for name in passed]
                first_row += batch.num_rows

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # Without a buffer, PyArrow loads a whole row group, which can be the whole file.
        with arrow_file(self.path) as file:
            yield pq.ParquetFile(
                file, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
            )


def _values(column: Any, name: str, numbers: NumberReader, first_row: int) -> Array:
    if any(test(column.type) for test in _TEXT):  # through text, decimals round correctly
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
