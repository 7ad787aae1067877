"""Writers of a job's rows: CSV, Parquet and .npy."""

import csv
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from vaeber.batch.parts import Output
from vaeber.batch.scores import records
from vaeber.data import Array
from vaeber.data.extras import require
from vaeber.data.files import PathLike, arrow_file, in_folder

Reader: TypeAlias = Callable[[bool], Iterator[Output]]
"""Gives all rows, with or without their values. A first pass without them settles the types."""
Writer: TypeAlias = Callable[[Path, Sequence[str], Reader], None]
"""It takes the names of the columns to write, in order."""

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_PLAIN_NUMBER = r"^[+-]?\d+(\.\d+)?$"


def check_output(path: PathLike, inputs: Sequence[PathLike], overwrite: bool) -> None:
    """Raises unless `path` may be written."""
    target = in_folder(path)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")
    for folder in {Path(source).resolve() for source in inputs} & {*target.parents}:
        raise ValueError(f"cannot write {path}: it would become a part of the input {folder}")
    if not target.exists():
        return
    if not target.is_file():
        raise ValueError(f"cannot write {path}: it is a folder, a pipe or a device")
    if any(os.path.exists(source) and target.samefile(source) for source in inputs):
        raise ValueError(f"cannot write {path}: it is also an input")
    if not overwrite:
        raise FileExistsError(f"{path} exists: pass `overwrite=True` to replace it")


def writer_for(path: Path) -> Writer:
    """The writer that the file's extension names."""
    writers = {".csv": _write_csv, ".parquet": _write_parquet, ".npy": _write_npy}
    writer = writers.get(path.suffix.lower())
    if writer is None:
        raise ValueError(f"cannot write {path}: its name must end in .csv, .parquet or .npy")
    if writer is _write_parquet:
        require("pyarrow", "tables")
    elif writer is _write_csv and importlib.util.find_spec("pyarrow") is None:
        return _write_plain_csv
    return writer


def _write_npy(path: Path, order: Sequence[str], read: Reader) -> None:
    """A structured array, or a plain one if it has only floats."""
    n, types, wanted = 0, dict[str, Any](), set(order)
    schema = _id_schema(read, holds_nulls=False)
    for rows in read(False):
        n += len(rows.ids or next(iter(rows.values.values())))
        reasons = {} if rows.reasons is None else {"reason": rows.reasons}
        for name, values in (_id_arrays(rows, schema) | reasons).items():
            types[name] = np.promote_types(types.get(name, values.dtype), values.dtype)
    dtype = np.dtype([(name, types.get(name, np.float64)) for name in order])
    header = (dtype, (n,)) if types else (np.dtype(np.float64), (n, len(order)))
    with path.open("r+b") as file:
        file.seek(_start_npy(path, *header))
        for rows in read(True):
            columns = {k: v for k, v in rows.values.items() if k in wanted} | _id_arrays(
                rows, schema
            )
            if rows.reasons is not None and len(rows.reasons) > 1:
                columns["reason"] = rows.reasons[rows.reason_codes]
            file.write(records(columns, dtype).view(np.uint8).data)


def _start_npy(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    """Writes the header, and gives its size. Only version 3 holds any name."""
    version = (1, 0) if "".join(dtype.names or ()).isascii() else (3, 0)
    return int(np.lib.format.open_memmap(path, "w+", dtype, shape, version=version).offset)


def _write_parquet(path: Path, order: Sequence[str], read: Reader) -> None:
    batches = _batches(order, read)
    first = next(batches)
    # Scores hardly repeat or compress, so only the other columns are given the time.
    others = [field.name for field in first.schema if field.type != "double"]
    options = {"use_dictionary": ["reason"], "compression": dict.fromkeys(others, "snappy")}
    start = require("pyarrow.parquet", "tables").ParquetWriter
    with arrow_file(path, "w") as file, start(file, first.schema, **options) as writer:
        writer.write(first)
        for batch in batches:
            writer.write(batch)


def _write_csv(path: Path, order: Sequence[str], read: Reader) -> None:
    pa, arrow_csv = require("pyarrow", "tables"), require("pyarrow.csv", "tables")
    with path.open("w", encoding="utf-8", newline="") as file:
        for batch in _batches(order, read):
            if not file.tell():
                csv.writer(file, lineterminator="\n").writerow(map(_as_plain_name, order))
                file.flush()
            safe = pa.record_batch(list(map(_as_plain_text, batch.columns)), batch.schema)
            arrow_csv.write_csv(safe, file.buffer, arrow_csv.WriteOptions(include_header=False))


def _write_plain_csv(path: Path, order: Sequence[str], read: Reader) -> None:
    """Without PyArrow: ten times slower, and only arrays can be read, so there are no ids."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_as_plain_name, order))
        for rows in read(True):
            cells = {k: np.where(np.isnan(v), "", v.astype(object)) for k, v in rows.values.items()}
            if rows.reasons is not None:
                cells["reason"] = rows.reasons[rows.reason_codes]
            writer.writerows(zip(*(cells[name] for name in order), strict=True))


def _batches(order: Sequence[str], read: Reader) -> Iterator[Any]:
    """Arrow record batches, with null for a missing value or reason."""
    pa, schema = require("pyarrow", "tables"), _id_schema(read)
    for rows in read(True):
        columns = {name: pa.array(v, from_pandas=True) for name, v in rows.values.items()}
        columns |= {field.name: rows.ids[field.name].cast(field.type) for field in schema}
        if rows.reasons is not None:
            reasons = pa.array([None, *rows.reasons[1:].tolist()], pa.string())
            columns["reason"] = reasons.take(rows.reason_codes)
        yield pa.record_batch({name: columns[name] for name in order})


def _id_schema(read: Reader, holds_nulls: bool = True) -> list[Any]:
    """The id columns' fields. A column becomes text if no one type of the output holds it."""
    fields: dict[str, Any] = {}
    for rows in read(False):
        if rows.ids is None:
            break
        for field in rows.ids.schema:
            gaps = not holds_nulls and rows.ids[field.name].null_count
            if fields.setdefault(field.name, field).type != field.type or gaps:
                fields[field.name] = field.with_type(require("pyarrow", "tables").string())
    return list(fields.values())


def _id_arrays(rows: Output, schema: list[Any]) -> dict[str, Array]:
    """Ids as NumPy holds them without objects: numbers and dates as they are, the rest as text."""
    arrays = {}
    for field in schema:
        column = rows.ids[field.name].cast(field.type)
        is_clock_time = require("pyarrow", "tables").types.is_time(field.type)
        if is_clock_time or (values := np.asarray(column)).dtype == object:
            values = np.asarray(column.cast("string").fill_null("")).astype(str)
        arrays[field.name] = values
    return arrays


def _as_plain_name(name: str) -> str:
    return "'" * bool(re.search(_FORMULA, name) and not re.search(_PLAIN_NUMBER, name)) + name


def _as_plain_text(column: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if column.type != "string" or column.null_count == len(column):
        return column
    compute = require("pyarrow.compute", "tables")
    risky = compute.and_not(
        compute.match_substring_regex(column, _FORMULA),
        compute.match_substring_regex(column, _PLAIN_NUMBER),
    )
    return compute.if_else(risky, compute.binary_join_element_wise("'", column, ""), column)
