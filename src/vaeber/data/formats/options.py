"""How files become rows of features."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from vaeber.data import checks
from vaeber.data.input_steps import InputSteps

SPACES = "spaces"
THOUSANDS = (",", ".", " ", "'")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each field is the command line's flag of the same name.

    Args:
        ids: Columns that are no features, and are passed through to the output.
        ignore: Columns that are no features.
        covariates: Columns that the networks read and do not model. By default, the model's own
            names for them, or else the last columns.
        scale: Divides every value, as 255 does for pixels. This and the next replace a model's own.
        binarize: After scaling, values above this become 1 and the others 0.
        header: Whether a text file has a header. By default it is detected.
        skip_rows: Lines to pass over at the top of a text file.
        delimiter: The character between fields, or "spaces" for any run of spaces and tabs. By
            default it is detected.
        decimal: The decimal mark. By default it is detected.
        thousands: The separator in numbers such as 3,750: a comma, point, space or apostrophe.
        na_values: Further words for a missing value, in any letter case. A number, such as -9999,
            counts by its value and in every format.
        encoding: Of text files.
        empty_rows: A row of separators alone, or a blank line in a file of one column, is a row
            of missing values ("keep") or no row ("skip"). By default such rows are kept, except
            below the last value, where spreadsheets leave them.
    """

    ids: Sequence[str] = ()
    ignore: Sequence[str] = ()
    covariates: Sequence[str] = ()
    scale: float | None = None
    binarize: float | None = None
    header: bool | None = None
    skip_rows: int = 0
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    thousands: str | None = None
    na_values: Sequence[Any] = ()
    encoding: str = "utf-8"
    empty_rows: Literal["keep", "skip"] | None = None

    def __post_init__(self) -> None:
        for name in ("ids", "ignore", "covariates"):
            given = getattr(self, name)
            columns = (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
            object.__setattr__(self, name, columns)
        missing = self.na_values if isinstance(self.na_values, Iterable) else str(self.na_values)
        missing = [missing] if isinstance(missing, str) else missing
        object.__setattr__(self, "na_values", tuple(str(v).strip().lower() for v in missing))
        for name, value in self.steps.given.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "skip_rows", checks.count(self.skip_rows, "skip_rows", 0, 10**6))
        mark = self.delimiter
        if (
            mark is not None
            and mark != SPACES
            and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0')
        ):
            raise ValueError(f"delimiter must be one ASCII character or 'spaces', got {mark!r}")
        if self.decimal is not None:
            checks.choice(self.decimal, "decimal", (".", ","))
        if self.thousands is not None:
            checks.choice(self.thousands, "thousands", THOUSANDS)
            if self.thousands in (self.decimal, " " * (mark == SPACES)):
                raise ValueError("`thousands` must differ from `decimal`, and from aligning spaces")
        if self.empty_rows is not None:
            checks.choice(self.empty_rows, "empty_rows", ("keep", "skip"))
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is unknown") from None

    @property
    def na_numbers(self) -> list[float]:
        numbers = []
        for text in self.na_values:
            with suppress(ValueError):
                numbers.append(float(text))
        return numbers

    @property
    def steps(self) -> InputSteps:
        return InputSteps(self.scale, self.binarize)
