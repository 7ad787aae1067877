"""Text whose columns are parted by runs of spaces or tabs, which PyArrow cannot split."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from vaeber.data.formats.layout import Record, uneven_row
from vaeber.data.formats.numbers import is_number
from vaeber.data.text import is_missing

_BATCH_CELLS = 2**18
_MARKED_NAME = re.compile(r"^# +(\S+)")  # as numpy.savetxt starts a header


def reader(lines: Iterable[str]) -> Any:
    spaced = (_MARKED_NAME.sub(r'"# \1"', line.replace("\t", " ").strip()) for line in lines)
    return csv.reader(spaced, delimiter=" ", skipinitialspace=True)


def suits(lines: list[str]) -> bool:
    """Whether numbers show only when lines are split at spaces. Raises if that could cut cells."""
    filled = [line.rstrip("\r\n") for line in lines if line.strip() and not line.startswith("#")]
    data = [line for line in filled if any(map(is_number, line.split()))]
    if any(map(_has_value, filled)) or all(map(is_number, data)) or 2 * len(data) < len(filled) - 1:
        return False
    grouped = all(any(map(is_number, _spaced_cells(line))) for line in data)
    # Above an index such as pandas prints, one name with a space would pass for a full header.
    firsts, above = [line.split()[0] for line in data], filled[: filled.index(data[0])]
    indexed = all(map(str.isdigit, firsts)) and len(set(firsts)) == len(firsts)
    if grouped or (indexed and any(map(_spaced_cells, above))):
        raise ValueError(
            "its columns are aligned, but some cells may hold a space: pass `delimiter='spaces'` "
            "if none does, or else save it as CSV"
        )
    return True


def without_comments(records: list[Record]) -> list[Record]:
    """A line that starts with "#" is one cell, unless it has a word for each column."""
    fields = len(records[-1].cells) if records else 0
    return [
        record._replace(cells=[" ".join(record.cells)])
        if record.cells[0].startswith("# ") and len(record.cells) != fields
        else record
        for record in records
    ]


def _has_value(line: str) -> bool:
    """When it is split at tabs alone."""
    cells = [cell.strip() for cell in line.removeprefix("\t").split("\t")]
    return any(is_missing(cell) or (is_number(cell) and " " not in cell) for cell in cells)


def _spaced_cells(line: str) -> list[str]:
    """Those with a single space inside, where longer gaps part the line."""
    cells = re.split(r"\s\s+|\t", line.strip())
    return [cell for cell in cells if " " in cell and len(cells) > 1]


def batches(lines: Iterable[str], fields: int) -> Iterator[Any]:
    """Record batches of text. A blank cell cannot be seen here, so it makes its row uneven."""
    rows = _even_rows(reader(lines), fields)
    while chunk := list(islice(rows, 1 + _BATCH_CELLS // fields)):
        columns = [pa.array(cells, pa.string()) for cells in zip(*chunk, strict=True)]
        yield pa.record_batch(columns, list(map(str, range(fields))))


def _even_rows(records: Any, fields: int) -> Iterator[list[str]]:
    row = line = 0
    try:
        for cells in records:
            if (line := line + 1) != records.line_num:
                raise csv.Error
            if len(cells) not in (0, fields):
                raise uneven_row(row, len(cells), "spaces", fields, " ".join(cells))
            if cells:
                row += 1
                yield cells
    except csv.Error:
        raise ValueError(f"row {row} (counting from 0) opens a quote and never closes it") from None
