"""Data files as one matrix with random access, for training, without a copy in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from vaeber.batch.inputs import Inputs
from vaeber.data.types import Array


@contextmanager
def complete_rows(inputs: Inputs, folder: Path) -> Iterator[tuple[Array, int]]:
    """A memory map of the rows without missing values, and the number of other rows.

    The rows are copied to a nameless file in `folder`, which nothing can change during training.
    """
    kept = missing = 0
    dtype = np.dtype(np.float64 if inputs.steps.binarize is None else np.uint8)
    with tempfile.TemporaryFile(dir=folder) as file:
        for block in inputs.blocks():
            if len(inputs.sources) == 1 and inputs.steps.binarize is None:
                dtype = block.x.dtype
            rows = np.ascontiguousarray(block.x[np.isfinite(block.x).all(axis=1)], dtype)
            file.write(rows.ravel().data)
            kept, missing = kept + len(rows), missing + len(block.x) - len(rows)
        if not kept:
            raise ValueError(f"{inputs}: every row has a missing value; `ignore` empty columns")
        file.flush()
        yield np.memmap(file, dtype, "r", shape=(kept, len(inputs.labels))), missing
