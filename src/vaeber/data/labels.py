"""Matches the labels of frames and of single rows to a model's feature names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from vaeber.data import Names
from vaeber.data.arrays import is_instance


def name_key(name: str) -> str:
    """What two spellings of one column name share. numpy.savetxt puts "# " before the first."""
    return "_".join(name.removeprefix("# ").casefold().split())


class Finder:
    """Finds columns by their exact name, or else by its key. No column answers to two names."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self._exact = labels, _grouped(labels)
        self._taken: dict[int, str] = {}

    @cached_property
    def alike(self) -> dict[str, list[int]]:
        return _grouped(map(name_key, self.labels))

    def __call__(self, name: str) -> list[int]:
        found = self._exact[name] or self.alike[name_key(name)]
        return [] if len(found) == 1 and self._taken.setdefault(found[0], name) != name else found


def names_of(labels: Sequence[Any], wanted: Names) -> tuple[str, ...] | None:
    """The labels as text, or None where they say nothing about the columns.

    That is pandas' own 0, 1, 2, ... unless they hold every `wanted` name, other whole numbers that
    hold none, and with no names wanted, labels that repeat and are not all text.
    """
    names = tuple(map(str, labels))
    types = set(map(type, labels))
    if all(issubclass(kind, str) for kind in types):
        return names
    whole = all(issubclass(kind, Integral) for kind in types)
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
    if not wanted or (names := names_of(labels, wanted)) is None:
        _require_unshuffled(tuple(map(str, labels)), name)
        return None
    if names == tuple(wanted):
        return None
    found = list(map(Finder(names), wanted))
    for column, matches in zip(wanted, found, strict=True):
        if len(matches) != 1:
            count = "more than one column" if matches else "no column"
            raise ValueError(f"{name} has {count} named {column!r}")
    return [matches[0] for matches in found]


def row_in_order(row: Any, wanted: Names, name: str) -> Any:
    """The wanted cells of a pandas Series or a named tuple. Any other row is left as it is."""
    if is_instance(row, "pandas", "Series"):
        found = places(list(row.index), wanted, name)
        return row if found is None else row.to_numpy()[found]
    fields = getattr(row, "_fields", ()) if isinstance(row, tuple) else ()
    if not (wanted and fields):
        return row
    # pandas renames a field whose label is no identifier, so a row in order may lack some names.
    has, needs = ([name_key(name) for name in names] for names in (fields, wanted))
    known = set(needs).intersection(has)
    in_place = {field for field, label in zip(has, needs, strict=False) if field == label}
    if len(known) < len(set(needs)) and known == in_place:
        return row
    return [row[index] for index in places(fields, wanted, name) or range(len(row))]


def _require_unshuffled(names: tuple[str, ...], name: str) -> None:
    counting = _counting(len(names)) if "0" in names else names
    if names != counting and set(names) == set(counting):
        raise ValueError(
            f"the columns of {name} are labelled 0, 1, 2, ... out of order, and there are no "
            "names to match them to: sort them, or pass an array to take them as they stand"
        )


def _grouped(keys: Iterable[str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def _counting(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
