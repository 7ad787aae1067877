"""Where blocks are scored: in this process, or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4

from vaeber._extras import require
from vaeber.batch.inputs import Block
from vaeber.batch.scorer import Scored, Scorer

Item = TypeVar("Item")
Work: TypeAlias = Iterator[tuple[Block, Scored | None]]
"""Blocks, each with its scores if an earlier run finished them."""
Results: TypeAlias = Generator[tuple[Block, Scored, bool], None, None]
"""The same blocks in the same order, their scores, and whether those are new."""


def run_here(scorer: Scorer, work: Work, n_threads: int | None) -> Results:
    for block, done in work:
        yield block, done or _score(scorer, block, n_threads), done is None


def run_on_cluster(scorer: Scorer, work: Work, n_threads: int | None, scheduler: Any) -> Results:
    """Rows travel inside their tasks, so workers need no shared files and Dask can redo any task.

    A worker runs a task on each of its threads, so by default a task takes one thread.
    """
    distributed = require("distributed", "dask")
    given = isinstance(scheduler, distributed.Client)
    with (
        nullcontext(scheduler) if given else distributed.Client(scheduler, set_as_default=False)
    ) as client:
        remote_scorer = client.submit(_same, scorer, key=f"vaeber-model-{uuid4().hex}")
        running: deque[tuple[Block, Scored | None, Any]] = deque()
        window = 0

        def oldest() -> tuple[Block, Scored, bool]:
            block, done, future = running.popleft()
            return block, done or future.result(), done is None

        for count, (block, done) in enumerate(work):
            if count % 16 == 0:  # clusters grow and shrink
                window = 2 + 2 * sum(client.nthreads().values())
            future = done or client.submit(
                _score,
                remote_scorer,
                block._replace(ids=None),
                n_threads or 1,
                key=f"vaeber-score-{uuid4().hex}",
                priority=-count,
            )
            running.append((block, done, future))
            while len(running) >= window:
                yield oldest()
        while running:
            yield oldest()


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Makes each item on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


@contextmanager
def write_behind() -> Iterator[Callable[..., None]]:
    """Gives a function that starts a call on another thread, once the call before it is done."""
    with ThreadPoolExecutor(1) as thread:
        last = thread.submit(lambda: None)

        def start(function: Callable[..., None], *arguments: Any) -> None:
            nonlocal last
            last.result()
            last = thread.submit(function, *arguments)

        yield start
        last.result()


def _same(scorer: Scorer) -> Scorer:
    return scorer


def _score(scorer: Scorer, block: Block, n_threads: int | None) -> Scored:
    try:
        return scorer.score(block.x, block.first_row, n_threads)
    except ValueError as error:
        raise in_file_terms(error, str(block.path)) from None


def in_file_terms(error: ValueError, files: str) -> ValueError:
    """An error about the argument x, reworded for the files and the flags that stand for it."""
    message = str(error).replace("x holds", f"{files} holds")
    return ValueError(message.replace("as in x / 255", "as --scale 255 does"))
