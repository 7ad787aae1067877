"""An optional progress bar, drawn by tqdm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vaeber.data.extras import require


@contextmanager
def progress_bar(shown: bool, total: int | None) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances the bar by some rows."""
    if not shown:
        yield lambda rows: None
        return
    with require("tqdm.auto", "progress").tqdm(total=total, unit=" rows", unit_scale=True) as bar:
        yield bar.update
