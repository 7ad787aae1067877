"""Readers for the public data sets that the benchmarks take from a data folder."""

import gzip
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat

_IDX_HEADER_BYTES = 16


def mnist(folder: str | Path, split: Literal["train", "test"]) -> NDArray[np.uint8]:
    """MNIST (LeCun, Cortes and Burges) from ``folder/mnist``, one 28 x 28 image a row."""
    stem = {"train": "train", "test": "t10k"}[split]
    raw = gzip.decompress(Path(folder, "mnist", f"{stem}-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(raw, np.uint8, offset=_IDX_HEADER_BYTES).reshape(-1, 784).copy()


def frey(folder: str | Path) -> NDArray[np.uint8]:
    """Frey Face (Brendan Frey) from ``folder/frey_rawface.mat``, one 28 x 20 frame a row."""
    return np.ascontiguousarray(loadmat(Path(folder, "frey_rawface.mat"))["ff"].T, np.uint8)
