"""Finds the header and the first row of data among the first records of a text file.

A line is passed over only if it cannot be data. Where it could be, an error names the argument.
DuckDB's sniffer makes no such promise: it takes all rows above a ragged one for title lines.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from vaeber.data.formats.numbers import is_number
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import place_name
from vaeber.data.labels import name_key
from vaeber.data.text import is_missing

_NEGLIGIBLE_CHANCE = 1e-6
_MEASURED = re.compile(r"\W*\d[^/]*")  # as "<0.5" is, and "1/s" is not
_YEAR = re.compile(r"(1[89]|2[01])\d\d", re.A)


class Record(NamedTuple):
    cells: list[str]
    line: int
    """The line on which it ends, counting from 1."""
    na_values: Sequence[str]

    def is_text(self, cell: str) -> bool:
        return not is_number(cell) and not is_missing(cell, self.na_values)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


class Layout(NamedTuple):
    lines_above: int
    fields: int
    """In each row of data."""
    columns: int
    """The fields less those that trailing separators make."""
    names: list[str] | None
    units: Sequence[str] = ()
    """The cells of a row under the header that is passed over."""


def find_layout(
    records: list[Record], delimiter: str, options: ReadOptions, features: Sequence[str]
) -> Layout:
    """`records` are not blank, and `features` are names that a header is expected to hold."""
    fields = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    above, header = options.skip_rows, None
    if options.header is not False:
        wanted = set(map(name_key, features or [*options.ids, *options.ignore]))
        header = _named_header(records, fields, wanted, options.header)
        if header is None:
            titles = list(takewhile(lambda record: _is_title(record, fields), records))
            if len(titles) < len(records):
                above, records = max([above, *(t.line for t in titles)]), records[len(titles) :]
            header = _likely_header(records, fields, options)
    below = [record for record in records if header is None or record.line > header.line]
    has_units = header and _starts_with_units(below, _feature_places(header, options, features))
    units = below.pop(0) if has_units else None
    rows = [record.cells for record in below]
    columns = min(fields, max(map(_used, rows), default=fields))
    if header is None:
        return Layout(above, fields, columns, None)

    names, width = [cell.strip() for cell in header.cells[: _used(header.cells)]], len(header.cells)
    if (width, columns, delimiter) == (1, 2, ","):
        raise ValueError(
            f"line {header.line} has one field and the rows have two: pass "
            f"`skip_rows={header.line}` if it is a title, or `delimiter=';'` for decimal commas"
        )
    if width == fields - 1 and columns == fields:
        if delimiter == options.thousands or not _could_name_rows([r[0].strip() for r in rows]):
            raise ValueError(
                f"line {header.line} has {width} fields and the rows have {fields}, but their "
                "first holds no row names: add the missing name to the header, or give the "
                "`delimiter`"
            )
        names.insert(0, "")  # R's write.table gives the row names no field in the header
    elif width < columns:
        raise ValueError(
            f"line {header.line} has {width} fields and the rows have {fields}: "
            f"pass `skip_rows={header.line}` if it is no header, or give the `delimiter`"
        )
    columns = max(len(names), columns)
    names += [""] * (columns - len(names))
    above, skipped = (units.line, units.filled) if units else (header.line, [])
    return Layout(above, max(fields, columns), columns, names, skipped)


def uneven_row(row: int, found: int, marks: str, fields: int, text: str) -> ValueError:
    return ValueError(
        f"row {row} (counting from 0) has {found} fields between {marks} instead of {fields}: "
        f"{text!r:.60}"
    )


def _feature_places(header: Record, options: ReadOptions, features: Sequence[str]) -> set[int]:
    wanted, others = (set(map(name_key, n)) for n in (features, [*options.ids, *options.ignore]))
    keys = enumerate(map(name_key, header.cells))
    return {at for at, key in keys if (key in wanted if wanted else key and key not in others)}


def _starts_with_units(rows: list[Record], features: set[int]) -> bool:
    """Whether the first has no number, and words over at least half of the numeric features."""
    if len(rows) < 2 or len(rows[0].cells) != len(rows[1].cells):
        return False
    if any(is_number(cell) or _MEASURED.fullmatch(cell) for cell in rows[0].cells):
        return False
    numeric = features & {at for row in rows for at, c in enumerate(row.cells) if is_number(c)}
    numeric -= {at for row in rows[1:] for at, cell in enumerate(row.cells) if row.is_text(cell)}
    worded = {at for at, cell in enumerate(rows[0].cells) if rows[0].is_text(cell)}
    return 2 * len(numeric & worded) >= len(numeric) > 0


def _named_header(records: list[Record], fields: int, wanted: set[str], sure: Any) -> Record | None:
    """The record that holds the wanted names. The caller may be `sure` that there is a header."""
    for index, record in enumerate(records[: _first_data(records, fields) + 1] if wanted else ()):
        if wanted <= set(map(name_key, record.cells)):
            if not sure and _could_be_chance(wanted, records[index + 1 :]):
                raise _header_or_data(record, "holds the columns' names, as other rows could")
            return record
    return None


def _could_be_chance(names: set[str], rows: list[Record]) -> bool:
    """Whether a row like these might well hold all the names, as ratings can hold 1, 2 and 3."""
    if not all(is_number(name) or is_missing(name) for name in names):
        return False
    counts = Counter(name_key(cell) for row in rows for cell in row.cells)
    total = max(1, counts.total())
    # The product of their frequencies, times the number of their orders.
    chance = math.prod(k * counts[name] / total for k, name in enumerate(sorted(names), 1))
    return chance > _NEGLIGIBLE_CHANCE


def _likely_header(records: list[Record], fields: int, options: ReadOptions) -> Record | None:
    """The fullest record above the data, or None if the first record is data."""
    first_data = _first_data(records, fields)
    candidates = records[: first_data + 1 if options.header else first_data or 1]
    top = max(candidates, key=lambda record: sum(not is_missing(cell) for cell in record.cells))
    if options.header:
        return top
    text = {place_name(index): cell for index, cell in enumerate(top.cells) if top.is_text(cell)}
    if text.keys() <= {*options.ids, *options.ignore}:
        numbers = list(filter(is_number, top.filled))
        if len(numbers) < max(2, fields - max(1, len(text))):
            return None
        if top.filled == list(map(str, range(len(numbers)))):
            doubt = "counts 0, 1, ..., as a header from pandas does"
        elif _are_years(numbers):
            doubt = "holds a run of years"
        else:
            return None
    elif any(map(is_number, top.filled)):
        doubt = f"mixes numbers with the text {next(iter(text.values()))!r:.40}"
    elif len(top.cells) >= fields and _is_sparse(top, records[first_data:]):
        doubt = "is mostly empty"
    else:
        return top
    raise _header_or_data(top, doubt)


def _are_years(cells: list[str]) -> bool:
    """In equal steps. Any two years are that, so they must be neighbours."""
    if not all(map(_YEAR.fullmatch, cells)):
        return False
    step, *others = {int(b) - int(a) for a, b in pairwise(cells)}
    return not others and step != 0 and (len(cells) > 2 or abs(step) == 1)


def _header_or_data(record: Record, doubt: str) -> ValueError:
    return ValueError(
        f"line {record.line} could be a header or data, because it {doubt}: "
        f"pass `header=True` or `header=False`, or `skip_rows={record.line}` if it is a title"
    )


def _is_title(record: Record, fields: int) -> bool:
    """One cell of words at the left, where a header or a row would have more."""
    first = record.cells[0].strip()
    if record.filled != [first] or not record.is_text(first) or not any(map(str.isalpha, first)):
        return False
    return first.startswith(("# ", "sep=")) or (fields > 2 and len(record.cells) == 1)


def _first_data(records: list[Record], fields: int) -> int:
    return next((i for i, r in enumerate(records) if _could_be_data(r, fields)), len(records))


def _could_be_data(record: Record, fields: int) -> bool:
    """False for text alone, and for a short note such as "Rows,6"."""
    filled = record.filled
    if not any(map(record.is_text, filled)):
        return True
    return any(map(is_number, filled)) and 2 * len(filled) > fields and len(record.cells) >= fields


def _could_name_rows(cells: list[str]) -> bool:
    """R's row names all differ, and are text or counts."""
    return len(set(cells)) == len(cells) and all(c.isdigit() or not is_number(c) for c in cells)


def _is_sparse(record: Record, rows: list[Record]) -> bool:
    """Whether it leaves half the columns without a name, as an id with no values would."""
    used = max((_used(row.cells) for row in rows), default=0)
    return 2 * (len(record.filled) + (not record.cells[0].strip())) <= used


def _used(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
