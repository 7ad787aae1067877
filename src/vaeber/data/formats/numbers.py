"""Numbers and missing values as text spells them, and Arrow columns of such text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeber.data import Floats
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import cell
from vaeber.data.text import MISSING, TRUTH_VALUES

_COULD_BE_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*$"
# Each thousands separator, with the other ways to type it.
_SEPARATORS = {",": ",", ".": ".", " ": " \xa0\u202f", "'": "'\u2019"}
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0}]\d\d)*(?:[{0}]\d{{3}})+(?:[{1}]\d+)?"  # pairs are India's
_ANY_GROUPED = _GROUPED.format("".join(_SEPARATORS.values()), ".,")
_NUMBER = re.compile(
    rf"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|{_ANY_GROUPED}|inf|infinity)|true|false", re.A
)


def is_number(cell: str) -> bool:
    """Under either decimal mark, and any thousands separator."""
    return len(cell) < 400 and _NUMBER.fullmatch(cell.strip().lower()) is not None


class NumberReader:
    """Reads one file's cells. The first that hold a decimal mark settle it for the whole file."""

    def __init__(self, options: ReadOptions, delimiter: str = ",") -> None:
        self._thousands, self._na_values = options.thousands, options.na_values
        self._decimal = options.decimal or {",": ".", ".": ","}.get(self._thousands or "")
        # Semicolons come from places where a point can group thousands.
        self._usual = None if delimiter == ";" else "."

    def read(self, columns: Sequence[Any], labels: Sequence[str], first_row: int) -> Floats:
        """A matrix with NaN for missing values."""
        cells, n = pa.concat_arrays(columns), len(columns[0])

        def quote(index: int) -> str:
            place = cell(first_row + index % n, labels[index // n])
            return f"{place} holds {cells[index].as_py()!r:.40}"

        text = _tidy(cells, self._na_values) if self._na_values else cells
        text = self._ungrouped(text) if self._thousands else text
        if self._decimal is None and (doubtful := self._settle_decimal(text)) is not None:
            mark = "," if "," in text[doubtful].as_py() else "."
            raise ValueError(
                f"{quote(doubtful)}, where the mark could be a decimal mark or group thousands: "
                f"pass `decimal={mark!r}` or `thousands={mark!r}`"
            )
        # Under decimal commas a point must not pass, so it becomes something no number holds.
        if self._decimal == ",":
            text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
        numbers = _cast(text)
        if numbers is None:
            text = _tidy(text)
            numbers = _cast(text)
        if numbers is None:
            index = _first_failure(text, n)
            raise ValueError(f"{quote(index)}, {self._advice(cells[index].as_py(), index % n)}")
        return np.asarray(numbers.to_numpy(zero_copy_only=False)).reshape(len(columns), n).T

    def _ungrouped(self, text: Any) -> Any:
        """A separator that parts no thousands stays, so that "1,5" is never 15."""
        marks = _SEPARATORS[self._thousands or ""]
        grouped = _GROUPED.format(marks, ".,".replace(marks, ""))
        bare = text
        for mark in marks:
            bare = pc.replace_substring(bare, mark, "")
        return pc.if_else(pc.match_substring_regex(text, rf"^\s*[+-]?{grouped}\s*$"), bare, text)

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
        if re.fullmatch(f"[+-]?{_ANY_GROUPED}", text.strip()) and not self._thousands:
            first = re.sub(r"[\d+-]", "", text.strip())[0]
            mark = next(mark for mark, forms in _SEPARATORS.items() if first in forms)
            other = ", or `delimiter='spaces'` if it is several numbers" * (first == " ")
            return f"which looks grouped: correct it, or pass `thousands={mark!r}`{other}"
        if is_number(text):
            return (
                f"which is no number with {self._decimal or '.'!r} as its decimal mark: "
                "correct it, or pass `decimal`"
            )
        if row > 2:
            return "which is not a number: correct it, or list it in `na_values` if it is missing"
        return (
            "which is not a number: correct it, list it in `na_values` if it is missing, "
            "name a text column with `ids` or `ignore`, "
            "or describe an unusual layout with `skip_rows` or `delimiter`"
        )


def _cast(text: Any) -> Any:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _tidy(text: Any, missing: Sequence[str] = MISSING) -> Any:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    text = pc.if_else(pc.is_in(text, pa.array(missing)), "nan", text)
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
