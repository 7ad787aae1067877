"""Scores blocks on a Dask cluster.

A task holds its rows, or their place in a file, so Dask can redo any that a lost worker had.
"""

from collections import deque
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from uuid import uuid4

from vaeber.batch.inputs import Block, Stamp, stamp
from vaeber.batch.runners import Results, Work, score_block
from vaeber.batch.scorer import Scored, Scorer
from vaeber.batch.versions import on_this_version, require_on_cluster
from vaeber.data.extras import require
from vaeber.data.formats.arrays import NpySource

_TASKS_A_THREAD = 2


def run_on_cluster(scorer: Scorer, work: Work, n_threads: int | None, scheduler: Any) -> Results:
    """A worker runs a task on each of its threads, so by default a task takes one thread."""
    distributed = require("distributed", "dask")
    if isinstance(scheduler, distributed.Client):
        connection = nullcontext(scheduler)
    else:
        connection = distributed.Client(scheduler, set_as_default=False)
    with connection as client:
        require_on_cluster(client)
        tasks, window = _Tasks(client, scorer, n_threads or 1), 0
        for count, (block, done) in enumerate(work):
            if count % 16 == 0:  # clusters grow and shrink
                window = _TASKS_A_THREAD * (1 + sum(client.nthreads().values()))
            tasks.add(block, done)
            yield from tasks.results(keep=window)
        yield from tasks.results(keep=0)


class _Tasks:
    """The blocks in flight, oldest first."""

    def __init__(self, client: Any, scorer: Scorer, n_threads: int) -> None:
        self._client, self._n_threads = client, n_threads
        self._scorer = client.submit(_same, scorer, key=f"vaeber-model-{uuid4().hex}")
        self._queue: deque[tuple[Block, Scored | None, Any]] = deque()
        self._workers_see_files = True

    def add(self, block: Block, done: Scored | None) -> None:
        self._queue.append((block, done, None if done else self._submit(block)))

    def results(self, keep: int) -> Results:
        while len(self._queue) > keep:
            block, done, future = self._queue.popleft()
            scored = done or future.result()
            if scored is None:
                self._workers_see_files = False
                scored = self._submit(block).result()
            yield block, scored, done is None

    def _submit(self, block: Block) -> Any:
        task: Any = score_block
        arguments: tuple[Any, ...] = (block._replace(ids=None),)
        if block.verbatim and self._workers_see_files:
            rows = range(block.first_row, block.first_row + len(block.x))
            task, arguments = _score_in_place, (block.path.absolute(), block.verbatim, rows)
        key = f"vaeber-score-{uuid4().hex}"
        return self._client.submit(
            on_this_version(task), self._scorer, *arguments, self._n_threads, key=key
        )


def _same(scorer: Scorer) -> Scorer:
    return scorer


def _score_in_place(
    scorer: Scorer, path: Path, expected: Stamp, rows: range, n_threads: int
) -> Scored | None:
    """None if this worker does not see the very file that the client does."""
    try:
        if stamp(path) != expected:
            return None
        source = NpySource(path)
        x = source.matrix(source.rows(rows.start, rows.stop))
        if stamp(path) != expected:
            return None
    except (OSError, EOFError, ValueError):
        return None
    return score_block(scorer, Block(path, rows.start, x, None, expected), n_threads)
