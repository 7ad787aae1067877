"""The rarest rows of a stream, and the cells that are most to blame for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vaeber.batch.blocks import Block
from vaeber.data import Array, BackendName, Floats
from vaeber.estimate.blame import blame_task
from vaeber.estimate.driver import run
from vaeber.model.graph import Graph

MAX_TOP = 10_000
_FEATURES = 3


class _Row(NamedTuple):
    score: float
    entry: dict[str, Any]
    x: Array
    texts: dict[int, Any]


class Worst:
    """Keeps `count` rows. Of rows that tie, the earlier is kept."""

    def __init__(self, count: int, model: Graph, backend: BackendName, threads: int | None) -> None:
        self._count, self._model, self._running = count, model, (backend, threads)
        self._rows: list[_Row] = []
        self._limit = np.inf

    def add(self, block: Block, scores: Floats, columns: dict[str, Floats]) -> None:
        if not self._count:
            return
        names = () if block.ids is None else block.ids.schema.names
        lower = np.flatnonzero(scores < self._limit)
        for row in lower[np.argsort(scores[lower], kind="stable")[: self._count]].tolist():
            ids = {name: _as_python(block.ids[name][row]) for name in names}
            path, place = block.origin(row)
            entry = {"file": str(path), "row": place, "ids": ids}
            entry |= {name: float(values[row]) for name, values in columns.items()}
            texts = {at: _as_python(cells[row]) for at, cells in block.texts.items()}
            self._rows.append(_Row(scores[row], entry, block.x[row].astype(np.float64), texts))
        if len(self._rows) >= 2 * self._count:
            self._limit = self._trimmed()[-1].score

    def _trimmed(self) -> list[_Row]:
        self._rows = sorted(self._rows, key=lambda kept: kept.score)[: self._count]
        return self._rows

    def explained(self, labels: Sequence[str], seed: int) -> list[Any]:
        """The rows, rarest first, each with its costliest features."""
        if not self._trimmed():
            return []
        task = blame_task(self._model, seed, "marginalize", *self._running)
        found = run(task, np.array([row.x for row in self._rows])).columns
        rows = zip(self._rows, found["blame"], found["expected"], strict=True)
        return [row.entry | {"features": self._features(labels, row, *own)} for row, *own in rows]

    def _features(
        self, labels: Sequence[str], row: _Row, costs: Floats, means: Floats
    ) -> list[Any]:
        features, schema = [], self._model.schema
        for j in np.argsort(-costs, kind="stable")[: min(_FEATURES, sum(costs >= 0))].tolist():
            both = np.array([row.x[j], means[j]])
            value, expected = (schema.columns[j].spelled(both) if schema else both).tolist()
            own = {"value": row.texts.get(j, value), "expected": expected, "cost": float(costs[j])}
            features.append({"name": labels[j], **own})
        return features


def _as_python(cell: Any) -> Any:
    try:
        return cell.as_py()
    except (OverflowError, ValueError):  # a time that is too late or too fine for Python
        return cell.cast("string").as_py()
