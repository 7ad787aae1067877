"""Finds the header and the first row of data among the first records of a text file.

A line is passed over only if it cannot be data. Where it could be, an error names the flag.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vaeber.batch.formats.source import name_key, place_name
from vaeber.batch.formats.spelling import is_number, is_text
from vaeber.batch.options import ReadOptions


class Record(NamedTuple):
    cells: list[str]
    line: int
    """The line on which it ends, counting from 1."""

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


def find_layout(
    records: list[Record], delimiter: str, options: ReadOptions, features: Sequence[str]
) -> Layout:
    """`records` are not blank, and `features` are names that a header is expected to hold."""
    fields = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    top = None if options.header is False else _top_record(records, fields, options, features)
    rows = [record.cells for record in records if top is None or record.line > top.line]
    columns = max(map(_used, rows), default=fields)
    if top is None:
        return Layout(options.skip_rows, fields, min(columns, fields), None)
    if len(top.cells) == 1 and fields > 1 and not options.header:
        if fields == 2 and delimiter == ",":
            raise ValueError(
                f"line {top.line} has one field and the rows have two: pass --skip-rows "
                f"{top.line} if it is a title, or --delimiter ';' for a column with decimal commas"
            )
        if fields > 2 or not top.cells[0].strip().isidentifier():
            return Layout(top.line, fields, min(columns, fields), None)  # a title, and no header

    names = [cell.strip() for cell in top.cells[: _used(top.cells)]]
    if len(top.cells) == fields - 1 and columns == fields:
        names.insert(0, "")  # R's write.table gives the row names no field in the header
    elif len(top.cells) < min(columns, fields):
        raise ValueError(
            f"line {top.line} has {len(top.cells)} fields and the rows have {fields}: "
            f"pass --skip-rows {top.line} if it is no header, or give the --delimiter"
        )
    columns = max(len(names), min(columns, fields))
    return Layout(top.line, max(fields, columns), columns, names + [""] * (columns - len(names)))


def _top_record(
    records: list[Record], fields: int, options: ReadOptions, features: Sequence[str]
) -> Record | None:
    """The header, or a title above data that has none."""
    first_data = next((i for i, r in enumerate(records) if _could_be_data(r, fields)), len(records))
    candidates = records[: first_data + 1]
    wanted = set(map(name_key, features or [*options.ids, *options.ignore]))
    if len(wanted) > 2 or any(map(is_text, wanted)):
        for record in candidates:
            if wanted <= set(map(name_key, record.cells)):
                return record
    if options.header:
        return max(candidates, key=lambda record: len(record.filled))

    top = max(records[: first_data or 1], key=lambda record: len(record.filled))
    counts = [str(number) for number in range(len(top.filled))]
    text_columns = {place_name(index) for index, cell in enumerate(top.cells) if is_text(cell)}
    if text_columns <= {*options.ids, *options.ignore}:
        if top.filled != counts or len(counts) < max(2, fields - 1):
            return None
        doubt = "counts 0, 1, ..., as a header from pandas does"
    elif any(map(is_number, top.filled)):
        doubt = "mixes text and numbers"
    elif len(top.cells) >= fields and _is_sparse(top, records[first_data:]):
        doubt = "is mostly empty"
    else:
        return top
    raise ValueError(
        f"line {top.line} could be a header or data, because it {doubt}: "
        f"pass --header or --no-header, or --skip-rows {top.line} if it is a title"
    )


def _could_be_data(record: Record, fields: int) -> bool:
    """False for text alone, and for a short note such as "Rows,6"."""
    filled = record.filled
    if not any(map(is_text, filled)):
        return True
    return any(map(is_number, filled)) and 2 * len(filled) > fields and len(record.cells) >= fields


def _is_sparse(record: Record, rows: list[Record]) -> bool:
    """Whether it leaves half the columns without a name, as an id with no values would."""
    used = max((_used(row.cells) for row in rows), default=0)
    return 2 * (len(record.filled) + (not record.cells[0].strip())) <= used


def _used(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
