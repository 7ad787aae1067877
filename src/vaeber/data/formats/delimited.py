"""Tables as text. DuckDB finds the delimiter, and PyArrow splits the file into cells."""

import csv
import io
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vaeber.data import Array
from vaeber.data.extras import require
from vaeber.data.files import arrow_file
from vaeber.data.formats import aligned
from vaeber.data.formats.layout import Record, find_layout, uneven_row
from vaeber.data.formats.numbers import NumberReader, is_number
from vaeber.data.formats.options import SPACES, ReadOptions
from vaeber.data.formats.source import Source, cell, place_name
from vaeber.data.frames import Kind

_BLOCK_BYTES = 2**22
_LONG_LINE = f"a line passes the limit of {_BLOCK_BYTES:,} bytes"
_HEAD_LINES = 200
_DECIMAL_COMMA = re.compile(
    r"(?mi)((?:^|[;\t|]) *[+-]?\d+(?:[^\w,;|\t\r\n]\d{3})*),(?=\d+(?:e[+-]?\d+)? *(?:[;\t|]|$))"
)
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.I)
_SNIFF = """
    SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar = true, header = false,
        null_padding = true, quote = '"', escape = '"', comment = '', max_line_size = 16777216)
"""


class DelimitedSource(Source):
    def __init__(
        self,
        path: Path,
        zipped: bool,
        options: ReadOptions,
        features: Sequence[str],
        database: Callable[[], Any],
    ) -> None:
        self.path, self._zipped, self._options = path, zipped, options
        lines = self._head()
        self._delimiter = options.delimiter or _sniff_delimiter(
            lines, options.thousands, database()
        )
        records = _records(lines, self._delimiter, options)
        if not records:
            raise ValueError("it holds no rows")
        self._layout = find_layout(records, self._delimiter, options, features)
        super().__init__(path, None, self._layout.names or self._layout.columns)
        self.units = self._layout.units

    def kind(self, place: int) -> Kind:
        return "text"

    def read(self, features: list[int], ids: list[int], most: int) -> Iterator[tuple[Array, Any]]:
        numbers = NumberReader(self._options, self._delimiter)
        labels = [self.labels[index] for index in features]
        others = sorted(set(range(self._layout.fields)) - set(features))
        first_row, last_cells = 0, []
        for batch in self._without_empty_rows(self._batches(), most):
            columns = batch.columns
            for index in others:
                self._check_text(columns[index], index, first_row)
            cells = [columns[index] for index in features]
            x = numbers.read(cells, labels, first_row) if cells else np.empty((len(batch), 0))
            for rows in (slice(start, start + most) for start in range(0, len(x), most)):
                yield x[rows], [pc.utf8_trim_whitespace(columns[index][rows]) for index in ids]
            first_row += len(x)
            last_cells = [columns[index][-1].as_py().strip() for index in others]
        for text in filter(_TOTAL.fullmatch, last_cells):
            raise ValueError(
                f"its last row is labelled {text!r}: delete it if it holds totals, "
                "or relabel it if it is data"
            )

    def _open(self) -> Any:
        return pa.input_stream(arrow_file(self.path), compression="gzip" if self._zipped else None)

    def _head(self) -> list[str]:
        """The first lines after `skip_rows`."""
        lines: list[str] = []
        size = quotes = 0
        for line in self._lines(self._options.skip_rows):
            lines.append(line)
            size, quotes = size + len(line), quotes + line.count('"')
            enough = len(lines) >= _HEAD_LINES or (size > 2**18 and len(lines) > 10)
            if enough and (quotes % 2 == 0 or size > _BLOCK_BYTES):  # not within a cell
                break
        return lines

    def _lines(self, skipped: int) -> Iterator[str]:
        with io.TextIOWrapper(self._open(), self._options.encoding) as file:
            for line in islice(iter(lambda: file.readline(_BLOCK_BYTES), ""), skipped, None):
                if len(line) == _BLOCK_BYTES:
                    raise ValueError(_LONG_LINE)
                if "\0" in line:
                    raise UnicodeError
                yield line.removeprefix("\ufeff")

    def _batches(self) -> Iterator[Any]:
        fields, uneven = self._layout.fields, []
        if self._delimiter == SPACES:
            yield from aligned.batches(self._lines(self._layout.lines_above), fields)
            return

        def on_uneven_row(row: Any) -> str:
            if not row.text.replace(self._delimiter, "").strip():
                return "skip"
            uneven.append(row)
            return "error"

        names = [str(index) for index in range(fields)]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=self._layout.lines_above,
            column_names=names,
            encoding=self._options.encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=True,
            ignore_empty_lines=fields > 1,
            invalid_row_handler=on_uneven_row,
        )
        # As text, no column can change its type late in the file, and an id like 007 stays whole.
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            with self._open() as file:
                yield from pyarrow.csv.open_csv(file, reading, parsing, as_text)
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error):
                raise UnicodeError from None
            if uneven:
                row, marks = uneven[0], f"{self._delimiter!r} marks"
                index = row.number - 1 - self._layout.lines_above
                raise uneven_row(index, row.actual_columns, marks, fields, row.text) from None
            if "straddl" in str(error):
                raise ValueError(f"a quote is never closed, or {_LONG_LINE}") from None
            raise

    def _without_empty_rows(self, batches: Iterator[Any], most: int) -> Iterator[Any]:
        """Applies `empty_rows`. By default, empty rows are held back until a value follows."""
        policy, self.empty_rows_skipped = self._options.empty_rows, 0
        for batch in batches:
            filled = np.full(batch.num_rows, policy == "keep")
            for column in batch.columns:
                if filled.all():
                    break
                filled |= np.asarray(pc.utf8_length(pc.utf8_trim_whitespace(column))) > 0
            if policy == "skip" or not filled.any():
                kept = batch.filter(filled)
            else:
                while waiting := min(most, self.empty_rows_skipped):
                    blank = pa.repeat("", waiting)
                    yield pa.record_batch([blank] * batch.num_columns, batch.schema)
                    self.empty_rows_skipped -= waiting
                kept = batch[: len(filled) - int(filled[::-1].argmax())]
            self.empty_rows_skipped += batch.num_rows - kept.num_rows
            if kept.num_rows:
                yield kept

    def _check_text(self, column: Any, index: int, first_row: int) -> None:
        """Refuses values that would be lost in a column which is not read as numbers."""
        spare = index >= self._layout.columns
        suspect = pc.match_substring_regex(column, r"\S" if spare else r"[\r\n]")
        for row in np.flatnonzero(suspect).tolist():
            text = column[row].as_py()
            if spare:
                place = cell(first_row + row, place_name(index))
                raise ValueError(f"{place} holds {text!r:.40}, but that column has no header")
            for cells in (line.split(self._delimiter) for line in text.splitlines()[1:]):
                if len(cells) == self._layout.fields and any(map(is_number, cells)):
                    place = cell(first_row + row, self.labels[index])
                    raise ValueError(f"{place} opens a quote that swallows the rows below it")


def _sniff_delimiter(lines: list[str], thousands: str | None, database: Any) -> str:
    duckdb = require("duckdb", "tables")
    with tempfile.TemporaryDirectory() as folder:
        # The sniffer would take the commas of "1,5;2,5" for delimiters.
        sample = Path(folder, "head.csv")
        sample.write_text(_DECIMAL_COMMA.sub(r"\1.", "".join(lines)), "utf-8")
        try:
            delimiter, columns = database.execute(_SNIFF, [str(sample)]).fetchone()
        except duckdb.Error:
            delimiter, columns = None, 0
    if (columns < 2 or delimiter == "\t") and thousands != " " and aligned.suits(lines):
        return SPACES
    if not columns:
        raise ValueError("its delimiter is unclear: look for a stray quote, or pass `delimiter`")
    delimiter = str(delimiter) if columns > 1 else ","
    if thousands and delimiter == "," and all(is_number(line) for line in lines if "," in line):
        return "|"  # one column, whose commas belong to its numbers
    return delimiter


def _records(lines: list[str], delimiter: str, options: ReadOptions) -> list[Record]:
    # This limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
    reader = (
        aligned.reader(lines) if delimiter == SPACES else csv.reader(lines, delimiter=delimiter)
    )
    try:
        records = [
            Record(cells, options.skip_rows + reader.line_num, options.na_values)
            for cells in reader
        ]
    except csv.Error as error:
        raise ValueError(f"line {options.skip_rows + reader.line_num}: {error}") from None
    records = [record for record in records if record.filled]
    return aligned.without_comments(records) if delimiter == SPACES else records
