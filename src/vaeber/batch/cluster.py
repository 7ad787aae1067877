"""The one path to Dask: a task on some rows as a delayed call, for collections and for files.

A call holds its rows, or their place in a file, so Dask can redo any that a lost worker had.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

import vaeber
from vaeber.batch.blocks import Block, Stamp
from vaeber.batch.inputs import stamp
from vaeber.data import Array
from vaeber.data.extras import require
from vaeber.data.formats.arrays import NpySource
from vaeber.estimate.driver import Part, Task, model_tables, run_tables
from vaeber.estimate.summary import Summary

_CALLS_A_THREAD = 2
# The standard library looks this up, so that a process can answer without having vaeber.
_VERSION = "vaeber:__version__"


class _InFile(NamedTuple):
    """Rows that a worker may be able to read for itself."""

    path: Path
    expected: Stamp
    start: int
    stop: int

    def read(self) -> Array | None:
        """None unless this worker sees the very file that the client does."""
        with suppress(OSError, EOFError, ValueError):
            if stamp(self.path) == self.expected:
                source = NpySource(self.path)
                x = source.matrix(source.rows(self.start, self.stop))
                return x if stamp(self.path) == self.expected else None
        return None


def run_rows(
    task: Task, rows: Any, name: str, first_row: int = 0, covariates: Any = None
) -> Part | None:
    """The task on one chunk, in this process. None for rows in a file that it cannot see."""
    assert task.model is not None
    if isinstance(rows, _InFile) and (rows := rows.read()) is None:
        return None
    if not rows.shape[0]:
        return Part({key: np.empty(0) for key in task.kept or ()}, Summary(0, False, {}, {}))
    tables = model_tables(task.model, rows, name, covariates)
    return run_tables(task, ((first_row + start, table) for start, table in tables))


def delay(task: Task, client: Any = None) -> Callable[..., Any]:
    """`run_rows` as a delayed call. All calls share one copy of the task, which a client keeps."""
    delayed = require("dask", "dask").delayed
    shared = delayed(task, name=f"vaeber-model-{uuid4().hex}", traverse=False)
    shared = client.persist(shared) if client else shared
    call = delayed(on_this_version(run_rows), nout=2)
    return lambda *arguments: call(shared, *arguments)


def run_on_cluster(
    task: Task, blocks: Iterator[tuple[Block, Part | None]], scheduler: Any
) -> Generator[tuple[Block, Part, bool], None, None]:
    """The blocks in order, each with its part, and whether that is new and not the given one."""
    connect = require("distributed", "dask").Client
    given = nullcontext(scheduler) if isinstance(scheduler, connect) else None
    with given or connect(scheduler, set_as_default=False) as client:
        require_on_cluster(client)
        call, workers_see_files = delay(task, client), True
        in_flight: deque[tuple[Block, Part | None, Any]] = deque()

        def submit(block: Block) -> Any:
            rows: Any = block.x
            if block.verbatim and workers_see_files:
                stop = block.first_row + len(rows)
                rows = _InFile(block.path.absolute(), block.verbatim, block.first_row, stop)
            return client.compute(call(rows, str(block.path), block.first_row))

        def finish(keep: int) -> Iterator[tuple[Block, Part, bool]]:
            nonlocal workers_see_files
            while len(in_flight) > keep:
                block, done, future = in_flight.popleft()
                if (part := done or future.result()) is None:
                    workers_see_files = False
                    part = submit(block).result()
                yield block, part, done is None

        for count, (block, done) in enumerate(blocks):
            if count % 16 == 0:  # clusters grow and shrink
                window = _CALLS_A_THREAD * (1 + sum(client.nthreads().values()))
            in_flight.append((block, done, None if done else submit(block)))
            yield from finish(window)
        yield from finish(0)


def require_on_cluster(client: Any) -> None:
    """Refuses a scheduler or worker without this version of vaeber: its numbers could differ."""
    try:
        found = {"scheduler": client.run_on_scheduler(resolve_name, _VERSION)}
    except (ImportError, AttributeError) as error:
        found = {"scheduler": error}
    workers = client.run(resolve_name, _VERSION, on_error="return")
    found |= {f"worker {address}": answer for address, answer in workers.items()}
    for who, answer in found.items():
        if answer != vaeber.__version__ and not isinstance(answer, OSError):  # a worker may die
            has = f"vaeber {answer}" if isinstance(answer, str) else f"no vaeber ({answer})"
            raise ImportError(
                f"the Dask {who} has {has}: install vaeber {vaeber.__version__} there"
            )


def on_this_version(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a worker that joins later check its own version.

    Dask sends a nested function as code, so `score` needs nothing from the worker's vaeber.
    """
    wanted = vaeber.__version__

    def score(*arguments: Any) -> Any:
        if (found := resolve_name(_VERSION)) != wanted:
            raise ImportError(f"a Dask worker has vaeber {found}: install vaeber {wanted} there")
        return function(*arguments)

    return score
