"""Readers of data files. A file's first bytes choose its reader, whatever its name."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from vaeber.data.extras import require
from vaeber.data.formats.arrays import IdxSource, NpySource
from vaeber.data.formats.folder import Keys
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import Source

_FORMATS = "data must be .npy, IDX, Parquet, CSV or TSV"


@contextmanager
def opener() -> Iterator[Callable[..., Source]]:
    """Gives a function that opens files. They share one connection to DuckDB, which takes ten
    times as long to make as a file to sniff. It must not outlive them, or a forked child hangs."""
    with ExitStack() as held:

        @cache
        def database() -> Any:
            return held.enter_context(require("duckdb", "tables").connect(config={"threads": 1}))

        yield partial(_open_source, database)


def _open_source(
    database: Callable[[], Any],
    path: Path,
    options: ReadOptions,
    features: Sequence[str],
    keys: Keys | None,
) -> Source:
    """The reader of a file. Known names of `features` help to find a text file's header.

    A part of a folder comes with its `keys`.
    """
    if not path.is_file():
        raise ValueError("it is a pipe or a device; name regular files")
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    with gzip.open(path) if zipped else path.open("rb") as file:
        magic = file.read(6)
    is_parquet = magic.startswith(b"PAR1") and not magic.decode("latin-1").isprintable()
    if keys is not None and not is_parquet:
        raise ValueError("it is not Parquet, as a folder's parts must be; name such files singly")
    if magic.startswith(b"\0\0"):
        return IdxSource(path, zipped)
    if zipped and magic.startswith((b"\x93NUMPY", b"PAR1")):
        raise ValueError("decompress it first: only IDX, CSV and TSV are read through gzip")
    if magic == b"\x93NUMPY":
        return NpySource(path)
    if magic.startswith(b"PK\3\4"):
        raise ValueError(f"it is a zip archive, as .npz and .xlsx files are; {_FORMATS}")
    if magic.startswith(b"\x80"):
        raise ValueError(f"it looks like a pickle, which is never loaded; {_FORMATS}")
    if not magic:
        raise ValueError("the file is empty")

    require("pyarrow", "tables")
    if is_parquet:
        from vaeber.data.formats.parquet import ParquetSource

        return ParquetSource(path, options, keys or {}, features)
    from vaeber.data.formats.delimited import DelimitedSource

    return DelimitedSource(path, zipped, options, features, database)
