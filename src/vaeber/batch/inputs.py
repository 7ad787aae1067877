"""Data files as one stream of blocks, with their columns matched to a model's features."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from os import PathLike as OsPathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from vaeber._extras import require
from vaeber._files import PathLike
from vaeber._types import Array
from vaeber.batch.formats import open_source
from vaeber.batch.formats.arrays import NpySource
from vaeber.batch.formats.source import Source, cell, name_key
from vaeber.batch.options import ReadOptions
from vaeber.network import Network

_BLOCK_CELLS = 2**21


class Block(NamedTuple):
    """Consecutive rows of one file."""

    path: Path
    first_row: int
    x: Array
    ids: Any
    """An Arrow record batch of the id columns, or None."""
    verbatim: bool
    """Whether x is a slice of a .npy file as it stands, which another process could map too."""


class _Selection(NamedTuple):
    source: Source
    features: list[int]
    ids: list[int]


class Inputs:
    """Opens every file and matches its columns at once, so that a mismatch stops a job early.

    Attributes:
        names: The features' names: the model's, else the first header's, else None.
        labels: `names`, or the columns' places.
        n: The number of rows, if every file states its own.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        options: ReadOptions,
        model: Network | None = None,
        refuse_missing: bool = False,
    ) -> None:
        self.paths = [Path(p) for p in ([paths] if isinstance(paths, (str, OsPathLike)) else paths)]
        if not self.paths:
            raise ValueError("inputs must name at least one file")
        self.options, self._refuse_missing = options, refuse_missing
        self.names = model.feature_names if model else None
        self._width = model.n_features if model else None
        self._selections = []
        for path in self.paths:
            with naming(path):
                self._selections.append(self._select(open_source(path, options, self.names or ())))
        self.sources = [selection.source for selection in self._selections]
        self.labels = self.names or [
            self.sources[0].labels[i] for i in self._selections[0].features
        ]
        counts = [source.n for source in self.sources if source.n is not None]
        self.n = sum(counts) if len(counts) == len(self.sources) else None

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    def blocks(self, most: int = _BLOCK_CELLS) -> Iterator[Block]:
        """All rows, in order, at most `most` at a time."""
        empty = True
        for source, features, ids in self._selections:
            first_row = 0
            with naming(source.path):
                size = max(1, min(most, _BLOCK_CELLS // len(source.labels)))
                for x, columns in source.read(features, ids, size):
                    if self._refuse_missing:
                        _require_finite(x, first_row, self.labels)
                    x, passed = self._transform(x), self._ids(columns)
                    yield Block(source.path, first_row, x, passed, self.is_verbatim(source))
                    first_row += len(x)
                    empty = False
        if empty:
            raise ValueError(f"{self}: there are no rows of data")

    def is_verbatim(self, source: Source) -> TypeGuard[NpySource]:
        """Whether the rows are those of a .npy file, with no column dropped or value changed."""
        edited = self.options.scale or self.options.binarize is not None or self.options.ignore
        return isinstance(source, NpySource) and not edited

    @property
    def empty_rows_skipped(self) -> int:
        return sum(source.empty_rows_skipped for source in self.sources)

    def _select(self, source: Source) -> _Selection:
        find = _Finder(source.labels)
        ids = [find(name) for name in self.options.ids]
        if self.names and source.named:
            features = [find(name) for name in self.names]
            for name in self.options.ignore:
                if name in self.names:
                    raise ValueError(f"--ignore names {name!r}, which is a feature of the model")
            return _Selection(source, features, ids)
        others = {*ids, *map(find, self.options.ignore), *source.row_names}
        features = [index for index in range(len(source.labels)) if index not in others]
        if not features:
            raise ValueError("it has no column of features")
        if self._width not in (None, len(features)):
            advice = "; name the others with --id or --ignore" * (
                len(features) > (self._width or 0)
            )
            raise ValueError(
                f"{self._width} features are needed, but it has {len(features)}: "
                f"{_listed([source.labels[index] for index in features])}{advice}"
            )
        self._width = len(features)
        if source.named:
            self.names = [source.labels[find(source.labels[index])] for index in features]
        return _Selection(source, features, ids)

    @np.errstate(over="ignore")
    def _transform(self, x: Array) -> Array:
        if self.options.scale is not None:
            x = x / self.options.scale
        if self.options.binarize is not None:
            x = np.where(np.isfinite(x), x > self.options.binarize, x)
        return x

    def _ids(self, columns: list[Any]) -> Any:
        if not columns:
            return None
        return require("pyarrow", "tables").record_batch(columns, names=list(self.options.ids))


class _Finder:
    """Finds a column by its exact name, or else whatever its letter case and outer spaces."""

    def __init__(self, labels: list[str]) -> None:
        self._labels = labels
        self._taken: dict[int, str] = {}

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for index, label in enumerate(self._labels):
            places[name_key(label)].append(index)
        return places

    def __call__(self, name: str) -> int:
        alike = self._places[name_key(name)]
        found = [index for index in alike if self._labels[index] == name] or alike
        if len(found) > 1:
            raise ValueError(f"more than one column is named {name!r}")
        if not found or self._taken.setdefault(found[0], name) != name:
            raise ValueError(f"no column is named {name!r}; it has {_listed(self._labels)}")
        return found[0]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes whatever is wrong with a file's content a ValueError that names the file."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path}: it is neither .npy, IDX nor Parquet, nor text in the expected encoding; "
            "for text, pass an --encoding such as cp1252 or utf-16"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (OSError, EOFError, NotImplementedError, zlib.error) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path}: it is damaged ({str(error).strip()})") from None


def stamp(path: Path) -> tuple[int, int]:
    """What changes when a file is written."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _require_finite(x: Array, first_row: int, labels: Sequence[str]) -> None:
    finite = np.isfinite(x)
    if not finite.all():
        row, column = divmod(int(finite.argmin()), len(labels))
        raise ValueError(
            f"{cell(first_row + row, labels[column])} is missing or infinite; "
            "--nan-policy omit goes on past such rows"
        )


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(f"{label!r:.40}" for label in labels[:8]) + ", ..." * (len(labels) > 8)
