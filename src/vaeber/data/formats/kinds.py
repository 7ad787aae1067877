"""Tells a file's columns of numbers from its columns of text."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeber.data.formats.numbers import is_number
from vaeber.data.formats.source import Source
from vaeber.data.frames import Kind, arrow_words
from vaeber.data.text import Words, is_missing

_ROWS = 2000
_FEW_NUMBERS, _FEW_WORDS, _STRAY_SHARE = 10, 3, 0.02


def kinds_of(source: Source, places: Sequence[int], na_values: Sequence[str]) -> list[Kind | None]:
    """By a column's type, or where that is text, by its first cells that are not missing.

    None for one that has no such cell.
    """
    kinds = {at: source.kind(at) for at in places}
    open_ones = [at for at in places if kinds[at] == "text"]
    undecided = set(open_ones)
    for _, columns in source.read([], open_ones, _ROWS) if open_ones else ():
        for at, column in zip(open_ones, columns, strict=True):
            if at in undecided and (kind := _kind(column, na_values)):
                kinds[at] = kind
                undecided.remove(at)
        if not undecided:
            break
    return [None if at in undecided else kinds[at] for at in places]


def _kind(column: pa.Array, na_values: Sequence[str]) -> Kind | None:
    """A few words among numbers are faults or marks of a gap, which the reader will name."""
    padded = pc.match_substring_regex(column := column.cast("string"), r"^0\d+$")
    if pc.any(padded).as_py() and pc.max(pc.utf8_length(column.filter(padded))).as_py() > 2:
        return "text"  # a code, such as the zip code 02134
    with suppress(pa.ArrowInvalid):
        if np.isfinite(np.asarray(column.cast(pa.float64()))).any():
            return "numbers"
    words: Words = arrow_words(column)
    counts = np.bincount(words.places + 1, minlength=len(words.distinct) + 1)[1:]
    filled = np.array([not is_missing(cell, na_values) for cell in words.distinct], bool)
    numbers = filled & np.array(list(map(is_number, words.distinct)), bool)
    if not filled.any():
        return None
    others = filled & ~numbers
    stray = counts[others].sum() <= _STRAY_SHARE * counts[filled].sum()
    marks = numbers.sum() > _FEW_NUMBERS and others.sum() <= _FEW_WORDS
    return "numbers" if stray or marks else "text"
