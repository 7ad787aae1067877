"""Files that hold one array: .npy and IDX. Axes after the first are flattened."""

import gzip
import math
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.data.formats.source import Source
from vaeber.data.tables import as_table

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class ArraySource(Source):
    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        if not shape or not math.prod(shape):
            raise ValueError(f"it holds no rows of values: its shape is {shape}")
        super().__init__(path, shape[0], math.prod(shape[1:]))
        self.row_shape = shape[1:]

    def matrix(self, rows: Array) -> Array:
        """Some of the array's rows, flat and in a dtype that the backends read."""
        return as_table(rows.reshape(-1, len(self.labels)), "the array").whole()

    def check_ids(self, ids: list[int]) -> None:
        if ids:
            raise ValueError("`ids` needs a table (Parquet, CSV or TSV), and this is an array")

    def _pick(self, rows: Array, features: list[int]) -> tuple[Array, Any]:
        x = self.matrix(rows)
        return x if features == list(range(x.shape[1])) else x[:, features], []


class NpySource(ArraySource):
    """Read, never mapped: touching the map of a file that has shrunk ends the process."""

    def __init__(self, path: Path) -> None:
        try:
            with np.errstate(over="ignore"):
                layout = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            raise ValueError(f"it is not a whole .npy array of numbers ({error})") from None
        if layout.dtype.kind not in "fiub":
            raise ValueError(f"it must hold a plain array of real numbers, not {layout.dtype}")
        self._shape, self._dtype, self._offset = layout.shape, layout.dtype, layout.offset
        self._by_column = not layout.flags.c_contiguous
        super().__init__(path, layout.shape)

    def rows(self, start: int, stop: int) -> Array:
        """A range of the array, as it is stored."""
        (n, *axes), d, size = self._shape, len(self.labels), self._dtype.itemsize
        # The rows are one run of the file, or under Fortran's order a run for each column.
        firsts = range(start, n * d, n) if self._by_column else [start * d]
        runs = np.empty((len(firsts), (stop - start) * d * size // len(firsts)), np.uint8)
        with self.path.open("rb") as file:
            for first, run in zip(firsts, runs, strict=True):
                file.seek(self._offset + first * size)
                _fill(run, file)
        cells: Array = runs.ravel().view(self._dtype)
        return cells.reshape((stop - start, *axes), order="F" if self._by_column else "C")

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        n = self._shape[0]
        for start in range(0, n, most):
            yield self._pick(self.rows(start, min(start + most, n)), features)


class IdxSource(ArraySource):
    """MNIST's format: two zeros, a type, a count of axes, their sizes, then big-endian values."""

    def __init__(self, path: Path, zipped: bool) -> None:
        self.path, self._zipped = path, zipped
        with self._open() as file:
            *_, code, axes = _fill(np.empty(4, "u1"), file).tolist()
            if code not in _IDX_TYPES:
                raise ValueError(f"it starts like an IDX file, but type {code:#04x} is unknown")
            self._shape = tuple(_fill(np.empty(axes, ">u4"), file).tolist())
        self._dtype = np.dtype(_IDX_TYPES[code])
        super().__init__(path, self._shape)

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        n, d = self._shape[0], len(self.labels)
        with self._open() as file:
            file.seek(4 + 4 * len(self._shape))
            for start in range(0, n, most):
                cells = np.empty(min(most, n - start) * d, self._dtype)
                yield self._pick(_fill(cells, file), features)
            if file.read(1):  # reaching the end also makes gzip test its checksum
                raise ValueError(f"it goes on after the {n:,} rows that its IDX header states")

    def _open(self) -> BufferedIOBase:
        return gzip.open(self.path) if self._zipped else self.path.open("rb")


def _fill(cells: Array, file: BufferedIOBase) -> Array:
    if file.readinto(cells.data) < cells.nbytes:
        raise ValueError("it is cut short: it holds less than its header states")
    return cells
