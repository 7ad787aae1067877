"""The rows that are held out, and their scores, which give a model its p-values."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from vaeber.data import Array, checks
from vaeber.data.text import UNSEEN
from vaeber.estimate.calibration import HeldOut
from vaeber.training.recipe import Purpose, generator
from vaeber.training.rows import Rows
from vaeber.training.run import DivergenceError, Fold, Run
from vaeber.training.survey import level_counts

_AUTO_FRACTION, _AUTO_MOST_ROWS = 0.1, 5000
_ENOUGH_ROWS = 500  # which know a p-value of 0.05 to within 0.01
_FOLDS = 5


def held_out_rows(n: int, validation: Any, open_ended: bool, seed: int) -> Array:
    """Their numbers, for a `validation` that is None, "auto" or a fraction."""
    count = 0
    if isinstance(validation, str):
        checks.choice(validation, "validation", ("auto",))
        count = min(_AUTO_MOST_ROWS, round(_AUTO_FRACTION * n)) if open_ended else 0
    elif validation is not None:
        fraction = checks.real(validation, "validation")
        if not 0 <= fraction < 1:
            raise ValueError(f"validation must be rows or a fraction below 1, got {fraction}")
        count = min(n - 1, max(int(fraction > 0), round(fraction * n)))
    return np.sort(generator(seed, Purpose.SPLIT).choice(n, count, replace=False))


def cross_fitted(n: int, first: Fold, train: Callable[[Array], Run], seed: int) -> list[Fold]:
    """Further models, each without some other rows, until enough or all have been held out."""
    folds = [first]
    if (lacking := _ENOUGH_ROWS - len(first.rows)) <= 0:
        return folds
    others = generator(seed, Purpose.SPLIT, 1).permutation(np.delete(np.arange(n), first.rows))
    parts = np.array_split(others, _FOLDS)
    wanted = math.ceil(lacking / max(1, len(parts[-1])))
    for rows in (np.sort(part) for part in parts[:wanted] if len(part)):
        with suppress(DivergenceError):
            folds.append(Fold(train(rows).model, rows))
    return folds


def held_out_parts(rows: Rows, folds: Sequence[Fold]) -> list[HeldOut]:
    """A category that only one row has counts as unseen, as it would if that row were new."""
    coding = folds[0].model.coding
    counts = level_counts(rows, coding) if coding else {}

    def as_new(x: Array) -> Array:
        for at, own in counts.items():
            x[np.isin(x[:, at], np.flatnonzero(own == 1)), at] = UNSEEN
        return x

    return [HeldOut(model, iter([(0, rows.only(held).mapped(as_new))])) for model, held in folds]
