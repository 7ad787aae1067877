"""Reads and writes on other threads, while this one scores."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")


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
