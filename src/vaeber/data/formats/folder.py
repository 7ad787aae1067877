"""A folder of Parquet parts, as Spark, Dask and Arrow write it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

Keys: TypeAlias = dict[str, str | None]
"""The columns that a part's folders hold in their names, as in day=2024-01-31."""

_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_MISLEADING = {
    "_delta_log": "a Delta table, whose parts include deleted rows: export it as plain Parquet",
    ".hoodie": "a Hudi table, whose parts include deleted rows: export it as plain Parquet",
    "_temporary": "still being written, or its writer failed: it holds _temporary",
}


def data_files(path: Path) -> list[tuple[Path, Keys | None]]:
    """A file itself, or a folder's parts in order, each with its keys."""
    if not path.is_dir():
        return [(path, None)]
    parts: list[tuple[Path, Keys | None]] = list(_parts(path, {}))
    if not parts:
        raise ValueError("it is a folder without Parquet parts")
    return parts


def _parts(folder: Path, keys: Keys) -> Iterator[tuple[Path, Keys]]:
    for path in sorted(folder.iterdir(), key=_by_numbers):
        key, is_key, value = map(unquote, path.name.partition("="))
        if path.name in _MISLEADING:
            raise ValueError(f"it is {_MISLEADING[path.name]}")
        if is_key and path.is_dir():
            yield from _parts(path, keys | {key: None if value == _NULL_KEY else value})
        elif path.name.startswith(("_", ".")):  # markers, summaries and checksums
            continue
        elif path.is_dir():
            raise ValueError(f"it holds the folder {path.name!r}, which is not named COLUMN=VALUE")
        else:
            yield path, keys


def _by_numbers(path: Path) -> tuple[list[str | int], str]:
    """Puts part.2 before part.10."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name
