"""Scores blocks in this process, while other threads read and write."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from vaeber.batch.inputs import Block
from vaeber.batch.scorer import Scored, Scorer

Item = TypeVar("Item")
Work: TypeAlias = Iterator[tuple[Block, Scored | None]]
"""Blocks, each with its scores if an earlier run finished them."""
Results: TypeAlias = Generator[tuple[Block, Scored, bool], None, None]
"""The same blocks in the same order, their scores, and whether those are new."""


def run_here(scorer: Scorer, work: Work, n_threads: int | None) -> Results:
    for block, done in work:
        yield block, done or score_block(scorer, block, n_threads), done is None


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


def score_block(scorer: Scorer, block: Block, n_threads: int | None) -> Scored:
    try:
        return scorer.score(block.x, block.first_row, n_threads)
    except ValueError as error:
        raise in_file_terms(error, str(block.path)) from None


def in_file_terms(error: Exception, files: str) -> ValueError:
    """An error about Python arguments, reworded for the files and the flags that stand for them."""
    message = str(error).replace("as in x / 255", "as --scale 255 does")
    message = message.replace("resume=True", "--resume").replace("x holds", f"{files} holds")
    return ValueError(message)
