"""The `likelihood` argument, in every form that it may take."""

from typing import Any, NamedTuple

from vaeber.data import checks
from vaeber.model.families import FAMILIES, Family


class Group(NamedTuple):
    """Consecutive columns with one family."""

    columns: int
    """0 for all of them."""
    family: type[Family]
    given: dict[str, Any]
    """The fields of an instance; none where the family was only named."""


def groups_of(likelihood: Any) -> list[Group]:
    """From a family's name or an instance, or from a list of (number of columns, either)."""
    if not isinstance(likelihood, (list, tuple)) or not likelihood:
        return [_group(0, likelihood)]
    for pair in likelihood:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            raise TypeError(f"likelihood must list (number of columns, family), got {pair!r:.60}")
    return [_group(checks.count(n, "a group's number of columns"), one) for n, one in likelihood]


def covering(groups: list[Group], d: int) -> list[Group]:
    """With every count stated. Raises unless they make d columns."""
    groups = [group._replace(columns=group.columns or d) for group in groups]
    if (count := sum(group.columns for group in groups)) != d:
        raise ValueError(f"likelihood covers {count} columns, but there are {d}")
    return groups


def _group(columns: int, family: Any) -> Group:
    if isinstance(family, Family):
        return Group(columns, type(family), family._fields())
    if isinstance(family, type) and issubclass(family, Family):
        return _group(columns, getattr(family, "name", None))
    if not isinstance(family, str):
        kind = type(family).__name__
        raise TypeError(
            f"likelihood must be a family, such as Bernoulli(), or its name, not {kind}"
        )
    return Group(columns, FAMILIES[checks.choice(family, "likelihood", FAMILIES)], {})
