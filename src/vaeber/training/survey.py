"""A first look at the training rows: what each column is, and which cells are wild."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, Floats, Names, checks
from vaeber.data.bad_rows import warn
from vaeber.data.coding import Coding
from vaeber.data.labels import name_key
from vaeber.data.schema import Column, Schema
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.families import Categorical
from vaeber.training import choices
from vaeber.training.choices import OVERRIDES, Choice
from vaeber.training.rows import Rows

_FEWEST_PIXELS, _GREY_LEVELS = 32, 256


class Typed(NamedTuple):
    """A table's features, in its own order, and how they are modelled."""

    rows: Rows
    likelihood: Any
    schema: Schema | None = None
    steps: ColumnSteps | None = None
    images: bool = False


def coding_for(likelihood: Any) -> Coding:
    """For a table that is yet to be read."""
    asked = _overrides(likelihood)
    categories = {name for name in asked if asked[name] == "categorical"}
    ignored = {name for name in asked if asked[name] == "ignore"}
    numbers = asked.keys() - categories - ignored - {n for n in asked if asked[n] == "bernoulli"}
    return Coding(settled=False, categories=categories, ignored=ignored, numbers=numbers)


def are_images(rows: Rows, d: int) -> bool:
    """Whether the cells are many, and all on one grid of a few levels, as pixels are."""
    if d < _FEWEST_PIXELS:
        return False
    cells = rows.sample()[:, :d]
    levels = np.unique(cells[np.isfinite(cells)])
    return len(levels) < 2 or bool(np.ptp(levels) < _GREY_LEVELS * np.diff(levels).min())


def typed(rows: Rows, names: Sequence[str], likelihood: Any) -> Typed:
    """Any columns past those that have `names` are covariates."""
    coding, asked = rows.coding or Coding(), _overrides(likelihood)
    for key in asked.keys() - set(map(name_key, names)):
        raise ValueError(f"`likelihood` names {key!r}, which is no column of {rows.name}")
    sample, counts = rows.sample(), level_counts(rows, coding)
    chosen, set_aside, recodes = dict[int, Choice](), dict[str, str](), dict[int, Floats]()
    for at, name in enumerate(names):
        family = asked.get(name_key(name))
        if vocabulary := coding.vocabularies.get(at):
            order = choices.real_levels(vocabulary.levels)
            levels = [vocabulary.levels[k] for k in order]
            found = choices.for_text(name, levels, counts[at][order], bool(family))
            recodes[at] = np.full(len(counts[at]) + 1, np.nan)
            recodes[at][order] = range(len(order))
        else:
            found = coding.unread.get(at) or choices.for_numbers(
                name, sample[:, at], rows.n, family
            )
        if isinstance(found, str):
            set_aside[name] = found
        else:
            chosen[at] = found
    if not chosen:
        raise ValueError(f"{rows.name} has no column to model: {listed(set_aside)}")
    kept = [*chosen, *range(len(names), rows.d)]

    def features(x: Array) -> Array:
        x = x[:, kept].astype(np.float64)
        for place, at in enumerate(chosen):
            if at in recodes:
                x[:, place] = recodes[at][np.nan_to_num(x[:, place], nan=-1).astype(np.intp)]
        return x

    own = rows.mapped(features) if set_aside or recodes else rows
    own = replace(own, d=len(kept), names=tuple(names[at] for at in chosen), coding=None)
    columns = list(chosen.values())
    if images := not (asked or recodes.keys() & chosen) and are_images(own, len(chosen)):
        cells = np.nan_to_num(sample[:, [*chosen]])
        binary = bool(((cells == 0) | (cells == 1)).all())
        alike = (Column(name, "bernoulli" if binary else "gaussian") for name in own.names or ())
        columns = [Choice(column, 0, 1) if binary else Choice(column) for column in alike]
    likelihood, steps = _likelihood_and_steps(columns)
    schema = Schema(tuple(choice.column for choice in columns), set_aside)
    return Typed(own, likelihood, schema, steps, images)


def level_counts(rows: Rows, coding: Coding) -> dict[int, Array]:
    """How many rows have each level of each column of text."""
    counts = {at: np.zeros(len(own.levels), int) for at, own in coding.vocabularies.items()}
    for _, x in rows.blocks() if counts else ():
        for at, own in counts.items():
            own += np.bincount(x[x[:, at] >= 0, at].astype(np.intp), minlength=len(own))
    return counts


def _likelihood_and_steps(chosen: list[Choice]) -> tuple[Any, ColumnSteps | None]:
    order = sorted(range(len(chosen)), key=lambda at: chosen[at].term)
    ordered, groups = [chosen[at] for at in order], []
    for (family, classes), run in groupby(choice.term for choice in ordered):
        groups.append((len(list(run)), Categorical(classes) if classes else family))
    likelihood = groups[0][1] if len(groups) == 1 else groups
    if len(groups) == 1 and all(choice == Choice(choice.column) for choice in chosen):
        return likelihood, None
    values = [
        (c.low, c.high, c.whole, c.column.family == "lognormal", c.offset, c.penalty)
        for c in ordered
    ]
    return likelihood, ColumnSteps(*np.column_stack([order, np.array(values, float)]).T)


def _overrides(likelihood: Any) -> dict[str, str]:
    own = likelihood.items() if isinstance(likelihood, Mapping) else ()
    return {
        name_key(str(name)): checks.choice(family, f"the likelihood of {name!r}", OVERRIDES)
        for name, family in own
    }


def listed(reasons: Mapping[Any, str]) -> str:
    shown = [f"{name!r:.60} ({why})" for name, why in list(reasons.items())[:12]]
    return ", ".join(shown) + ", ..." * (len(reasons) > 12)


class LeftOutWarning(UserWarning):
    """`fit` has set some columns or cells aside."""


def left_out(schema: Schema | None, wild: Mapping[int, tuple[int, float]], names: Names) -> Any:
    """Says so, and gives the number of wild cells by the name or place of their column."""
    labelled = {names[at] if names else at: found for at, found in wild.items()}
    aside = {
        n: why for n, why in (schema.set_aside if schema else {}).items() if why != "on request"
    }
    cells = {name: f"{count:,}, such as {one:.7g}" for name, (count, one) in labelled.items()}
    parts = [f"set aside the columns {listed(aside)}"] * bool(aside)
    parts += [f"left out wild values in the columns {listed(cells)}"] * bool(cells)
    if parts:
        warn(f"fit {', and '.join(parts)}", LeftOutWarning)
    return {name: count for name, (count, _) in labelled.items()}
