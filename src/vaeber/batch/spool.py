"""Files as one matrix on disk, for training."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vaeber.batch.inputs import Inputs
from vaeber.data import Array

_COPIED_CELLS = 2**20


@contextmanager
def usable_rows(inputs: Inputs, folder: Path, gaps: bool) -> Iterator[tuple[Array, int]]:
    """A memory map of the rows that can be trained on, and the number of other rows.

    The rows are copied to a nameless file in `folder`, which nothing can change during training.
    """
    kept = missing = 0
    d = len(inputs.labels) - inputs.n_covariates
    read = [at for at in range(d) if at not in inputs.coding.unread]
    dtype: np.dtype[Any] = np.dtype(np.float64)
    with ExitStack() as held:
        file = held.enter_context(tempfile.TemporaryFile(dir=folder))
        for block in inputs.blocks():
            x = block.x
            if not (finite := np.isfinite(x)).all():
                enough = finite[:, :d].any(axis=1) if gaps else finite[:, read].all(axis=1)
                x = x[enough & finite[:, d:].all(axis=1) & ~np.isinf(x).any(axis=1)]
            if inputs.steps.binarize is not None and d == x.shape[1] and not np.isnan(x).any():
                x = x.astype(np.uint8)
            if kept and not np.can_cast(x.dtype, dtype):  # the rows so far are widened, once
                file.flush()
                old, dtype = np.memmap(file, dtype, "r"), np.dtype(np.float64)
                file = held.enter_context(tempfile.TemporaryFile(dir=folder))
                for start in range(0, len(old), _COPIED_CELLS):
                    file.write(old[start : start + _COPIED_CELLS].astype(dtype).data)
            dtype = dtype if kept else x.dtype
            file.write(np.ascontiguousarray(x, dtype).ravel().data)
            kept, missing = kept + len(x), missing + len(block.x) - len(x)
        if not kept:
            raise ValueError(f"{inputs}: every row has a missing value; `ignore` empty columns")
        file.flush()
        yield np.memmap(file, dtype, "r", shape=(kept, len(inputs.labels))), missing
