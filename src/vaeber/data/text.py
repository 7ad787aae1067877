"""Cells of text: the words for a missing value, and the numbers that stand for categories."""

import math
import re
import unicodedata
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, Floats

_SPREADSHEET_ERRORS = "#div/0! #value! #ref! #name? #num! #null! #spill! #calc!".split()  # noqa: SIM905
MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", *_SPREADSHEET_ERRORS)
TRUTH_VALUES = {"true": "1", "false": "0"}
MAX_LEVELS = 10_000
UNSEEN = -1
DOUBTFUL = ("na", "none")
"""Words for a missing value that can be categories too: they are, where a model has them."""
_SYNONYMS = {"true": "yes", "false": "no"}
_ESCAPED = re.compile(r"^'(?=[=+\-@])")  # as formulas are in our own CSV
_ROUND_NUMBER = re.compile(r"([+-]?\d+)[.,]0*")


def is_missing(cell: str, others: Sequence[str] = ()) -> bool:
    return cell.strip().lower() in (*MISSING, *others)


class Words(NamedTuple):
    """A column, without its repeats."""

    distinct: Sequence[Any]
    places: Array
    """Of each cell among those; -1 for a null."""


class Vocabulary:
    """Numbers a column's categories, whatever their letter case and spacing.

    Without `levels`, it learns them as they come, until it is `full`.
    """

    def __init__(self, levels: Sequence[str] | None = None) -> None:
        self.levels, self._grows = list(levels or ()), levels is None
        self._codes = {level_key(level): code for code, level in enumerate(self.levels)}

    @property
    def full(self) -> bool:
        return self._grows and len(self.levels) > MAX_LEVELS

    def codes(self, words: Words, na_values: Sequence[str] = ()) -> Floats:
        """NaN for a missing cell, and `UNSEEN` for one that is no level."""
        if self.full:
            return np.full(len(words.places), float(UNSEEN))
        known = [self._code(_spelling(cell), na_values) for cell in words.distinct]
        return np.array([*known, math.nan])[words.places]

    def _code(self, text: str, na_values: Sequence[str]) -> float:
        key, missing = level_key(text), is_missing(text, na_values)
        if missing and (key in na_values or key not in DOUBTFUL):
            return math.nan
        if key not in self._codes and self._grows and not self.full:
            self._codes[key] = len(self.levels)
            self.levels.append(text)
        return self._codes.get(key, math.nan if missing else UNSEEN)


def level_key(text: str) -> str:
    """What the spellings of one category share. A column of whole numbers that has a gap is often
    saved as 1.0, 2.0, ..."""
    key = _ESCAPED.sub("", " ".join(unicodedata.normalize("NFKC", text).casefold().split()))
    key = key.removesuffix(".")
    return whole[1] if (whole := _ROUND_NUMBER.fullmatch(key)) else _SYNONYMS.get(key, key)


def _spelling(cell: Any) -> str:
    whole = isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer()
    return "" if cell is None else str(int(cell) if whole else cell).strip()
