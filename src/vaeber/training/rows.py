"""Random access to the training rows where they lie, so that no large input is copied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vaeber.backends.keys import shuffled
from vaeber.data.arrays import is_instance
from vaeber.data.input_steps import Preparer
from vaeber.data.tables import as_table, tables
from vaeber.data.types import Array

_BLOCK_CELLS = 2**17


@dataclass(frozen=True)
class Rows:
    """An n x d matrix. `array` holds it where a backend can read it in place, but for `gaps`."""

    name: str
    n: int
    d: int
    take: Callable[[Array], Array]
    array: Array | None
    names: tuple[str, ...] | None
    gaps: Array | tuple[()] = ()
    """As in `Schedule`."""

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """C-contiguous blocks, cut alike for any container, each with its first row's number."""
        size = max(1, _BLOCK_CELLS // self.d)
        for start in range(0, self.n, size):
            if self.array is None or len(self.gaps):
                block = self.take(np.arange(start, min(start + size, self.n)))
            else:
                block = self.array[start : start + size]
            yield start, np.ascontiguousarray(block)

    def minibatches(self, size: int, seed: int, steps: range) -> Iterator[tuple[int, Array]]:
        """Each step with the numbers of its rows, in the order of `Learner.train`."""
        step, per_epoch = steps.start, -(-self.n // size)
        while step < steps.stop:
            epoch, batch = divmod(step, per_epoch)
            stop = min(self.n, (batch + steps.stop - step) * size)
            order = shuffled(np.arange(batch * size, stop), self.n, seed, epoch)
            for start in range(0, len(order), size):
                yield step, order[start : start + size]
                step += 1

    def split(self, count: int, random: "np.random.Generator") -> tuple["Rows", "Rows"]:
        """All but `count` rows picked at random, and those."""
        held = np.sort(random.choice(self.n, count, replace=False))
        kept_before = held - np.arange(count)

        def take_kept(rows: Array) -> Array:
            return self.take(rows + np.searchsorted(kept_before, rows, side="right"))

        return (
            replace(self, n=self.n - count, take=take_kept, gaps=kept_before),
            replace(self, n=count, take=lambda rows: self.take(held[rows]), array=None),
        )


def as_rows(
    value: object,
    name: str,
    width: int | None = None,
    columns: Sequence[str] | None = None,
    prepare: Preparer | None = None,
) -> Rows:
    """Arrays and sparse matrices stay where they are. Frames and chunks become one array.

    Rows are prepared as they are taken. A `Rows` counts as prepared already.
    """
    if isinstance(value, Rows):
        return value
    raw = _raw_rows(value, name, width, columns)
    if prepare is None:
        return raw
    for _, block in raw.blocks():
        prepare(block)
    prepare.finish()
    return replace(raw, take=lambda rows: prepare.steps.apply(raw.take(rows)), array=None)


def _raw_rows(value: object, name: str, width: int | None, columns: Sequence[str] | None) -> Rows:
    parts = []
    for _, table in tables(value, name, width, columns):
        if table.array is None and (source := _indexable(value)) is not None:
            return Rows(name, table.n, table.d, _converter(source, name), None, None)
        # A reader may refill one buffer for every chunk.
        parts.append(table.whole().copy() if hasattr(value, "__next__") else table.whole())
    array = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return Rows(name, len(array), table.d, array.__getitem__, array, table.names)


def _indexable(value: Any) -> Any:
    if getattr(value, "ndim", None) != 2:
        return None
    if is_instance(value, "scipy.sparse", "spmatrix", "sparray"):
        return value.tocsr()
    return value if isinstance(value, np.ndarray) else None


def _converter(source: Any, name: str) -> Callable[[Array], Array]:
    return lambda rows: as_table(source[rows], name).whole()
