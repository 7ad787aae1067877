"""Chooses a family for each column of a table, or sets the column aside."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vaeber.data import Array, Floats
from vaeber.data.schema import MAX_DECIMALS, Column
from vaeber.data.text import DOUBTFUL, MAX_LEVELS, level_key
from vaeber.model.families import FAMILIES
from vaeber.training.wild import TAIL, tame

OVERRIDES = (*(name for name in FAMILIES if name != "multinomial"), "lognormal", "ignore")
_ANY = float(np.finfo(np.float64).max)
_MOST_LEVELS, _MOST_LONE_SHARE, _FEW = 1000, 0.1, 3
_MOST_CODES, _COMMON_SHARE, _COMMON_COUNT = 10, 0.02, 10
_STRAY_SHARE = 0.002  # of cells that may lie outside a family which suits all the others
_MOST_MEAN_COUNT, _LEAST_COUNT_SKEW = 30, 0.2
_LEAST_LOG_GAIN = 0.15  # nats a cell
_FEWEST = 10
_PENALTY = 1000.0
# Where new categories come all the time, they must not bury the rows that are really wrong.
_ROUTINE_PENALTY, _ROUTINE_SHARE = 50.0, 0.001
_MOST_STEP = 5  # between the values of a counter, on average
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = re.compile(
    r"\d{4}([-/.])\d\d?\1\d|(?<![\d.])\d\d?([-/.]) ?\d\d?\2 ?(\d\d){1,2}(?!\d)"
    r"|\d:\d\d|^(19|20)\d\d[-/ ]?(q\d|w\d\d?|[01]\d)$"
    rf"|^\d\d?/(19|20)\d\d$|\d[-/. ]*{_MONTH}\b|\b{_MONTH}[-/., ]+\d",
    re.I,
)
_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|serial|index)$)|[a-z]I[dD]$")
_TIME_NAME = re.compile(
    r"(?i:(^|[^a-z])(t|ts|at|(date)?time(stamp)?|date|epoch)($|[^a-z]))|Time|Date"
)
_AMOUNT = re.compile(r"[-+(]?([$€£¥] ?-?[\d.,]+\)?|[\d.,]+ ?[%$€£¥])")
_CODE = re.compile(r"[A-Z]{2,5}")


class Choice(NamedTuple):
    """A column, and its share of the model's `ColumnSteps`."""

    column: Column
    low: float = -_ANY
    high: float = _ANY
    whole: bool = False
    offset: float = 0
    penalty: float = _PENALTY

    @property
    def term(self) -> tuple[str, int]:
        """Its family in the model, and its classes. Two of them need only one logit."""
        if self.column.family != "categorical":
            return self.column.family.replace("lognormal", "gaussian"), 0
        classes = int(self.high - self.low) + 1
        return ("categorical", classes) if classes > 2 else ("bernoulli", 0)


def for_text(name: str, levels: Sequence[str], counts: Array, asked: bool) -> Choice | str:
    """Or else the reason to set it aside. A category needs levels that new rows will have too."""
    if asked and len(levels) > MAX_LEVELS:
        raise ValueError(f"column {name!r} has more than {MAX_LEVELS:,} categories")
    lone = np.count_nonzero(counts == 1)
    if not levels:
        return "empty"
    if not asked and 2 * sum(bool(_TIME.search(level[:60])) for level in levels) > len(levels):
        return "times"
    if not asked and len(levels) > _MOST_CODES and all(map(_AMOUNT.fullmatch, levels)):
        return f"numbers with a unit, such as {levels[0]:.20}"
    if not asked and (
        len(levels) > _MOST_LEVELS or lone > max(_FEW, _MOST_LONE_SHARE * counts.sum())
    ):
        return "ids, free text or too many categories"
    routine = lone > max(_FEW, _ROUTINE_SHARE * counts.sum())
    choice = Choice(Column(name, "categorical", tuple(levels)), 0, len(levels) - 1, True)
    return choice._replace(penalty=_ROUTINE_PENALTY) if routine else choice


def real_levels(levels: Sequence[str]) -> list[int]:
    """Their places, in order. NA is one only among codes such as EU, and None among any others."""
    keys = list(map(level_key, levels))
    others = [level for level, key in zip(levels, keys, strict=True) if key not in DOUBTFUL]
    codes = len(others) > 1 and all(map(_CODE.fullmatch, others))
    kept = (at for at, key in enumerate(keys) if others and (key != "na" or codes))
    return sorted(kept, key=keys.__getitem__)


@np.errstate(all="ignore")
def for_numbers(name: str, cells: Floats, n: int, family: str | None) -> Choice | str:
    """From a sample of n rows, in order. A family that the caller names keeps its own support."""
    if not len(values := cells[np.isfinite(cells)]):
        return "empty"
    if family is None and (reason := _why_no_feature(name, values, n)):
        return reason
    usual = tame(values)
    column = Column(
        name, family or "gaussian", (), _decimals(usual), None if usual.min() < 0 else 0
    )
    positive = usual[usual >= 0]
    stray = TAIL if (usual[usual < 0] == -1).all() else _STRAY_SHARE  # -1 often means "unknown"
    if family not in (None, "lognormal"):
        return Choice(column)
    if family and not positive.any():
        raise ValueError(f"column {name!r} has no positive value, so it cannot be lognormal")
    if not family and (positive.size < (1 - stray) * usual.size or np.ptp(positive) == 0):
        return Choice(column)
    if not family and (discrete := _discrete(column, positive)):
        return discrete

    # Zeros need room below the other values, and rounding needs half a step.
    half_step = 0 if column.decimals is None else 10.0**-column.decimals / 2
    offset = half_step if positive.all() else np.quantile(positive[positive > 0], 0.1)
    logs = np.log(positive + offset)
    gain = np.log((positive / positive.max()).std() * positive.max() / logs.std()) - logs.mean()
    if not family and not (gain > _LEAST_LOG_GAIN and len(positive) >= _FEWEST):
        return Choice(column)
    low = 0 if offset else float(np.finfo(np.float64).tiny)
    least = 0 if positive.all() else float(np.quantile(positive[positive > 0], 0.01)) / 2
    return Choice(column._replace(family="lognormal", least=least), low, offset=float(offset))


def _why_no_feature(name: str, values: Floats, n: int) -> str | None:
    """Counters and clocks: their next values will be new."""
    steps, whole = np.diff(values), bool((values == np.rint(values)).all())
    distinct, timed = len(np.unique(values)), _TIME_NAME.search(name)
    if distinct < _FEWEST:
        return "times" if timed and (values.min() > 1e9 or _are_dates(values)) else None
    if _are_dates(values) or (timed and (values.min() > 1e9 or np.ptp(steps) < 1e-6 * steps.min())):
        return "times"
    if whole and (_ID_NAME.search(name) or values.min() > 2**50):
        return "ids"
    rising = steps.min() > 0 and (np.ptp(values) < _MOST_STEP * n or values.min() > 1e9)
    shuffled = distinct == len(values) and np.ptp(values) < n
    return "ids or times" if whole and (rising or shuffled) else None


def _are_dates(values: Floats) -> bool:
    """Such as 20240131."""
    month, day = np.divmod(values % 10_000, 100)
    in_year = (month >= 1) & (month <= 12) & np.isin(day, range(1, 32))
    return bool(((values > 1.9e7) & (values < 2.2e7) & in_year).all())


def _discrete(column: Column, values: Floats) -> Choice | None:
    """A flag, a few codes whose ends are common, or a count, which may start from 1."""
    whole = values[values == np.rint(values)]
    if len(whole) < (1 - _STRAY_SHARE) * len(values):
        return None
    codes, counts = np.unique(whole, return_counts=True)
    low, high, column = float(codes[0]), float(codes[-1]), column._replace(decimals=0, least=0)
    if (low, high) == (0, 1):
        return Choice(column._replace(family="bernoulli"), 0, 1, True)
    common = counts >= max(_COMMON_COUNT, _COMMON_SHARE * len(whole))
    closed = common[-1] and (common[0] or low == 0)
    if closed and low <= _MOST_CODES and 0 < high - low < _MOST_CODES:
        return Choice(column._replace(family="categorical"), low, high, True, -low)
    skew = (((whole - whole.mean()) / whole.std()) ** 3).mean()
    if low <= 2 and whole.mean() <= _MOST_MEAN_COUNT and skew > _LEAST_COUNT_SKEW:
        first = float(low == 1 and counts.argmax() == 0 and common[0])
        return Choice(column._replace(family="negative_binomial"), first, _ANY, True, -first)
    return None


def _decimals(values: Floats) -> int | None:
    """The fewest that write every value, unless those are too few or too small to show it."""
    for decimals in range(MAX_DECIMALS + 1) if len(np.unique(values)) > 1 else ():
        if (values.round(decimals) == values).all():
            return decimals
    return None
