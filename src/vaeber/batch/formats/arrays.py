"""Files that hold one array: .npy and IDX. Axes after the first are flattened."""

import gzip
import math
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from vaeber._tables import as_table
from vaeber._types import Array
from vaeber.batch.formats.source import Source

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class ArraySource(Source):
    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        if not shape or not math.prod(shape):
            raise ValueError(f"it holds no rows of values: its shape is {shape}")
        super().__init__(path, shape[0], math.prod(shape[1:]))

    def matrix(self, rows: Array) -> Array:
        """Some of the array's rows, flat and in a dtype that the backends read."""
        return as_table(rows.reshape(-1, len(self.labels)), "the array").whole()

    def _pick(self, rows: Array, features: list[int], ids: list[int]) -> tuple[Array, Any]:
        if ids:
            raise ValueError("--id needs a table (Parquet, CSV or TSV), and this is an array")
        x = self.matrix(rows)
        return x if len(features) == len(self.labels) else x[:, features], []


class NpySource(ArraySource):
    def __init__(self, path: Path) -> None:
        self.path = path
        array = self.mapped()
        if array.dtype.kind not in "fiub":
            raise ValueError(f"it must hold a plain array of real numbers, not {array.dtype}")
        super().__init__(path, array.shape)

    def mapped(self) -> Array:
        """The whole array, mapped anew so that a job over many files keeps few of them open."""
        try:
            with np.errstate(over="ignore"):
                return np.asarray(np.load(self.path, mmap_mode="r", allow_pickle=False))
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            raise ValueError(f"it is not a whole .npy array of numbers ({error})") from None

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        array = self.mapped()
        for start in range(0, len(array), most):
            yield self._pick(array[start : start + most], features, ids)


class IdxSource(ArraySource):
    """MNIST's format: two zeros, a type, a count of axes, their sizes, then big-endian values."""

    def __init__(self, path: Path, zipped: bool) -> None:
        self.path, self._zipped = path, zipped
        with self._open() as file:
            *_, code, axes = _exactly(file, 4)
            if code not in _IDX_TYPES:
                raise ValueError(f"it starts like an IDX file, but type {code:#04x} is unknown")
            self._shape = tuple(np.frombuffer(_exactly(file, 4 * axes), ">u4").tolist())
        self._dtype = np.dtype(_IDX_TYPES[code])
        super().__init__(path, self._shape)

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        n, row_bytes = self._shape[0], len(self.labels) * self._dtype.itemsize
        with self._open() as file:
            file.seek(4 + 4 * len(self._shape))
            for start in range(0, n, most):
                values = _exactly(file, min(most, n - start) * row_bytes)
                yield self._pick(np.frombuffer(values, self._dtype), features, ids)
            if file.read(1):  # reaching the end also makes gzip test its checksum
                raise ValueError(f"it goes on after the {n:,} rows that its IDX header states")

    def _open(self) -> BufferedIOBase:
        return gzip.open(self.path) if self._zipped else self.path.open("rb")


def _exactly(file: BufferedIOBase, size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise ValueError("it is cut short: it holds less than its IDX header states")
    return data
