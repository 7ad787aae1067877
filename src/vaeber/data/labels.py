"""Matches the labels of frames and of single rows to a model's feature names."""

from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from vaeber.data import Names
from vaeber.data.arrays import is_instance


def names_of(labels: Sequence[Any], wanted: Names) -> tuple[str, ...] | None:
    """The labels as text, or None where they say nothing about the columns.

    That is pandas' own 0, 1, 2, ... unless they hold every `wanted` name, other whole numbers that
    hold none, and with no names wanted, labels that repeat and are not all text.
    """
    names = tuple(map(str, labels))
    if all(isinstance(label, str) for label in labels):
        return names
    whole = all(isinstance(label, Integral) for label in labels)
    counting = whole and names == _counting(len(names))
    if not wanted:
        return None if counting or len(set(names)) < len(names) else names
    found = set(names).intersection(wanted)
    if whole and len(found) < len(wanted) and (counting or not found):
        return None
    return names


def places(labels: Sequence[Any], wanted: Names, name: str) -> list[int] | None:
    """Where each wanted column is, or None if the columns are to be taken as they stand.

    `wanted` is empty if the columns have a known order but no names, and None if they have neither.
    """
    if wanted is None:
        return None
    names = names_of(labels, wanted)
    if not wanted or names is None:
        _require_unshuffled(tuple(map(str, labels)), name)
        return None
    if names == tuple(wanted):
        return None
    counts = Counter(names)
    for column in wanted:
        if counts[column] != 1:
            found = "no column" if not counts[column] else "more than one column"
            raise ValueError(f"{name} has {found} named {column!r}")
    place = {column: index for index, column in enumerate(names)}
    return [place[column] for column in wanted]


def row_in_order(row: Any, wanted: Names, name: str) -> Any:
    """The wanted cells of a pandas Series or a named tuple. Any other row is left as it is."""
    if is_instance(row, "pandas", "Series"):
        found = places(list(row.index), wanted, name)
        return row if found is None else row.to_numpy()[found]
    fields = getattr(row, "_fields", ()) if isinstance(row, tuple) else ()
    if not (wanted and fields):
        return row
    # pandas renames a field whose label is no identifier, so a row in order may lack some names.
    known = set(wanted).intersection(fields)
    in_place = {field for field, label in zip(fields, wanted, strict=False) if field == label}
    if len(known) < len(wanted) and known == in_place:
        return row
    return [row[index] for index in places(fields, wanted, name) or range(len(row))]


def _require_unshuffled(names: tuple[str, ...], name: str) -> None:
    counting = _counting(len(names)) if "0" in names else names
    if names != counting and set(names) == set(counting):
        raise ValueError(
            f"the columns of {name} are labelled 0, 1, 2, ... out of order, and there are no "
            "names to match them to: sort them, or pass an array to take them as they stand"
        )


def _counting(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
