"""Numbers and missing values as text spells them, and Arrow columns of such text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeber.data import Floats
from vaeber.data.formats.source import cell

_COULD_BE_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*$"
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
TRUTH_VALUES = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)|true|false", re.A)


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    return len(cell) < 400 and _NUMBER.fullmatch(cell.strip().lower()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_text(cell: str) -> bool:
    """Neither a number nor a missing value."""
    return not is_number(cell) and not is_missing(cell)


class NumberReader:
    """Reads one file's cells. The first that hold a decimal mark settle it for the whole file."""

    def __init__(self, decimal: str | None, delimiter: str = ",") -> None:
        self._decimal = decimal
        # Semicolons come from places where a point can group thousands.
        self._usual = None if delimiter == ";" else "."

    def read(self, columns: Sequence[Any], labels: Sequence[str], first_row: int) -> Floats:
        """A matrix with NaN for missing values."""
        cells, n = pa.concat_arrays(columns), len(columns[0])

        def quote(index: int) -> str:
            place = cell(first_row + index % n, labels[index // n])
            return f"{place} holds {cells[index].as_py()!r:.40}"

        if self._decimal is None and (doubtful := self._settle_decimal(cells)) is not None:
            raise ValueError(
                f"{quote(doubtful)}, where the mark could be a decimal mark or group thousands: "
                "pass `decimal='.'` or `decimal=','` to say which is the decimal mark"
            )
        # Under decimal commas a point must not pass, so it becomes something no number holds.
        text = cells
        if self._decimal == ",":
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        numbers = _cast(text)
        if numbers is None:
            text = _tidy(text)
            numbers = _cast(text)
        if numbers is None:
            index = _first_failure(text, n)
            raise ValueError(f"{quote(index)}, {self._advice(cells[index].as_py(), index % n)}")
        return np.asarray(numbers.to_numpy(zero_copy_only=False)).reshape(len(columns), n).T

    def _settle_decimal(self, cells: Any) -> int | None:
        """Sets the decimal mark if the cells show it. Gives a cell that leaves it in doubt."""
        raw = bytes(cells.buffers()[2] or b"")
        marks = [mark for mark in ".," if mark.encode() in raw]
        if marks == [self._usual]:
            self._decimal = self._usual
        elif marks:
            doubtful = pc.match_substring_regex(cells, _COULD_BE_THOUSANDS)
            for mark in marks:
                plain = pc.match_substring_regex(cells, rf"^\s*[+-]?\d*[{mark}]\d+([eE].*)?\s*$")
                if pc.any(pc.and_not(plain, doubtful)).as_py():
                    self._decimal = mark
                    return None
            if pc.any(doubtful).as_py():
                return int(pc.index(doubtful, True).as_py())
        return None

    def _advice(self, text: str, row: int) -> str:
        if is_number(text.replace(",", "").replace(".", "").replace("\xa0", "")):
            return (
                f"which is no number with {self._decimal or '.'!r} as its decimal mark: "
                "remove any thousands separators, or pass `decimal`"
            )
        if row > 2:
            return "which is not a number: correct it, or leave it empty if it is missing"
        return (
            "which is not a number: correct it, name a text column with `ids` or `ignore`, "
            "or describe an unusual layout with `skip_rows` or `delimiter`"
        )


def _cast(text: Any) -> Any:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _tidy(text: Any) -> Any:
    text = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), "nan", text)
    for word, digit in TRUTH_VALUES.items():
        text = pc.if_else(pc.equal(text, word), digit, text)
    return text


def _first_failure(text: Any, n: int) -> int:
    """The index of the topmost cell that is no number, in columns of n cells laid end to end."""
    order = np.arange(len(text)).reshape(-1, n).T.ravel()
    by_row, low, high = text.take(order), 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _cast(by_row[low:middle]) is None else (middle, high)
    return int(order[low])
