"""Text whose columns are parted by runs of spaces or tabs, which PyArrow cannot split."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from vaeber.data.formats.layout import uneven_row
from vaeber.data.formats.numbers import is_number

_BATCH_CELLS = 2**18
_MARKED_NAME = re.compile(r"^# +(\S+)")  # as numpy.savetxt starts a header


def reader(lines: Iterable[str]) -> Any:
    spaced = (_MARKED_NAME.sub(r'"# \1"', line.replace("\t", " ").strip()) for line in lines)
    return csv.reader(spaced, delimiter=" ", skipinitialspace=True)


def suits(lines: list[str]) -> bool:
    """Whether most lines show numbers only when they are split at spaces as well as at tabs."""
    filled = [line for line in lines if line.strip()]
    hidden = sum(
        any(map(is_number, line.split())) and not any(map(is_number, line.split("\t")))
        for line in filled
    )
    return hidden > 0 and 2 * hidden >= len(filled) - 1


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
