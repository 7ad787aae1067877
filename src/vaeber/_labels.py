"""Matches the labels of frames and of single rows to a model's feature names."""

from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from vaeber._arrays import is_instance


def names_of(labels: Sequence[Any], wanted: Sequence[str] | None) -> tuple[str, ...] | None:
    """The labels as text, or None for whole numbers that say nothing about the columns.

    That is pandas' own 0, 1, 2, ... unless they hold every `wanted` name, and other numbers that
    hold none.
    """
    names = tuple(map(str, labels))
    if not all(isinstance(label, Integral) for label in labels) or is_shuffled(names):
        return names
    counting = names == _counting(len(names))
    if wanted is None:
        return None if counting or len(set(names)) < len(names) else names
    found = set(names).intersection(wanted)
    return names if len(found) == len(wanted) or (found and not counting) else None


def is_shuffled(names: tuple[str, ...] | None) -> bool:
    """Whether these are 0, 1, 2, ... in another order."""
    if not names or "0" not in names:
        return False
    counting = _counting(len(names))
    return names != counting and set(names) == set(counting)


def places(labels: Sequence[Any], wanted: Sequence[str] | None, name: str) -> list[int] | None:
    """Where each wanted column is, or None if the columns are to be taken as they stand."""
    names = None if wanted is None else names_of(labels, wanted)
    if wanted is None or names is None or names == tuple(wanted):
        return None
    counts = Counter(names)
    for column in wanted:
        if counts[column] != 1:
            found = "no column" if not counts[column] else "more than one column"
            raise ValueError(f"{name} has {found} named {column!r}")
    place = {column: index for index, column in enumerate(names)}
    return [place[column] for column in wanted]


def row_in_order(row: Any, wanted: Sequence[str] | None, name: str) -> Any:
    """The wanted cells of a pandas Series or a named tuple. Any other row is left as it is."""
    if wanted is None:
        return row
    if is_instance(row, "pandas", "Series"):
        found = places(list(row.index), wanted, name)
        return row if found is None else row.to_numpy()[found]
    # pandas renames a field whose label is no identifier, so some names alone prove nothing.
    if hasattr(row, "_fields") and set(wanted) <= set(row._fields):
        return [getattr(row, column) for column in wanted]
    return row


def _counting(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
