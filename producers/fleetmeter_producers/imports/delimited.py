"""CSV, with any common separator and anything above the header."""

import contextlib
import csv
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fleetmeter_producers.imports.headers import HEADER_ROW_MAX, header_score
from fleetmeter_producers.imports.source import (
    COLUMNS_MAX,
    FAULTS_MAX,
    LINE_BYTES_MAX,
    ROWS_PER_BATCH,
    CellRows,
    Fault,
    Lines,
    Source,
    Table,
)

# Arrow makes a whole row of each empty line in a block, at about 8 bytes a cell.
_CELLS_PER_BLOCK_MAX = 2**27
# A block of rubbish has millions of short rows, and Arrow hands them over one by one before any can be judged.
_SHORT_ROWS_MAX = 2 * FAULTS_MAX
_SEPARATORS = ",;\t|"
_WRAPPINGS = {
    # Arrow keeps the quotes of a cell that has a space before them.
    " ": r'^ +"(.*)" *$',
    # An export, ours included, puts an apostrophe before what a spreadsheet would run as a formula.
    "'": r"^'([-=+@])",
}


class _Header(NamedTuple):
    names: list[str]
    separator: str
    # A quoted name may hold a line break.
    first_line: int
    line: int

    @property
    def width(self) -> int:
        """Up to its last name."""
        return max(place for place, name in enumerate(self.names) if name.strip()) + 1


def delimited_table(source: Source, expected: frozenset[str]) -> Table:
    top = [line for line, _ in islice(source.text_lines(), HEADER_ROW_MAX)]
    candidates = (header for separator in _SEPARATORS for header in _top_rows(top, separator))
    header = max(candidates, key=lambda header: header_score(header.names[:COLUMNS_MAX], expected), default=None)
    if header is None or not "".join(header.names).strip():
        raise source.refusal("the file is empty.")
    source.check_width(len(header.names))
    _check_empty_lines(source, len(header.names))
    has_rows = next(islice(source.text_lines(), header.line, None), None) is not None
    read = partial(_read, source, header) if has_rows else lambda places: iter(())
    # Spreadsheets separate with semicolons where the comma is the decimal mark, but others do so too.
    return Table(header.names, read, decimal_mark=None, likely_decimal_mark=None if header.separator == ";" else ".")


def _top_rows(top: list[str], separator: str) -> Iterator[_Header]:
    reader, first_line = csv.reader(top, delimiter=separator, skipinitialspace=True), 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            yield _Header(cells, separator, first_line, reader.line_num)
            first_line = reader.line_num + 1


def _check_empty_lines(source: Source, width: int) -> None:
    lines_max = _CELLS_PER_BLOCK_MAX // width
    if lines_max < LINE_BYTES_MAX and any(max(map(block.count, b"\r\n")) > lines_max for block in source.blocks()):
        raise source.refusal(f"it has {width:,} columns, and over {lines_max:,} nearly empty lines together.")


def _read(source: Source, header: _Header, places: Sequence[int]) -> Iterator[CellRows]:
    names = [str(place) for place in range(len(header.names))]
    # Arrow reads the header as a row too: until it has met a whole row, it hands over none of the ragged ones.
    numbering = _Numbering(header.first_line - 1, header.width)
    with source.opened() as (stream, share_read):
        try:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=LINE_BYTES_MAX,
                    skip_rows=header.first_line - 1,
                    column_names=names,
                    encoding=source.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=numbering.set_aside,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            for batch in reader:
                lines, ragged = numbering.lines_of(batch.columns)
                start = int(lines.searchsorted(header.line + 1))
                yield CellRows(lines[start:], [_unquoted(batch[place][start:]) for place in places], (), share_read())
                yield from _ragged_batches(ragged, header, places, share_read())
            yield from _ragged_batches(numbering.rest(), header, places, 1)
            _check_last_row(source, numbering)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise source.wrong_encoding() from None
            if numbering.short_rows > _SHORT_ROWS_MAX:
                problem = f"over {FAULTS_MAX:,} rows cannot be read: they lack some of the {header.width} columns."
                raise source.refusal(problem) from None
            raise source.refusal(
                f"a quote is never closed, or a row is too long, after line {numbering.line}."
            ) from None


def _check_last_row(source: Source, numbering: _Numbering) -> None:
    """Arrow takes a quote that is never closed to hold the rest of the file."""
    if numbering.line > numbering.row_line:
        last_row = islice(source.text_lines(), numbering.row_line - 1, None)
        if sum(line.count('"') for line, _ in last_row) % 2:
            raise source.refusal(f"line {numbering.row_line} opens a quote that is never closed.")


class _Numbering:
    """Arrow counts rows and leaves out ragged ones. People count lines, and a quoted cell may hold several."""

    def __init__(self, skipped_lines: int, width: int) -> None:
        self.short_rows, self._width = 0, width
        # The last line so far, and the one on which its row starts.
        self.line = self.row_line = self._row = skipped_lines
        self._ragged: deque[tuple[int, str]] = deque()

    def set_aside(self, row: pyarrow.csv.InvalidRow) -> str:
        self._ragged.append((row.number, row.text))
        self.short_rows += row.actual_columns < self._width and bool(row.text.strip(f"{_SEPARATORS} "))
        return "skip" if self.short_rows <= _SHORT_ROWS_MAX else "error"

    def lines_of(self, columns: Sequence[pa.Array]) -> tuple[Lines, list[tuple[int, str]]]:
        """The first line of each row of a batch, and the ragged rows among them and right after with theirs."""
        heights = np.ones(len(columns[0]), np.int64)
        for column in columns:
            if b"\n" in column.buffers()[2].to_pybytes():
                heights += np.asarray(pc.count_substring(column, "\n"))
        ragged: dict[int, str] = {}
        while self._ragged and self._ragged[0][0] <= self._row + len(heights) + len(ragged) + 1:
            number, text = self._ragged.popleft()
            ragged[number - self._row - 1] = text
        is_whole = np.ones(len(heights) + len(ragged), bool)
        is_whole[list(ragged)] = False
        all_heights = np.empty(len(is_whole), np.int64)
        all_heights[is_whole], all_heights[~is_whole] = heights, [text.count("\n") + 1 for text in ragged.values()]
        lines = self.line + 1 + np.cumsum(all_heights) - all_heights
        self._row += len(lines)
        self.row_line = int(lines.max(initial=self.row_line))
        self.line += int(all_heights.sum())
        return lines[is_whole], [(int(lines[place]), text) for place, text in ragged.items()]

    def rest(self) -> list[tuple[int, str]]:
        rows = []
        for _, text in self._ragged:
            self.row_line = self.line + 1
            rows.append((self.row_line, text))
            self.line += text.count("\n") + 1
        return rows


def _ragged_batches(
    ragged: list[tuple[int, str]], header: _Header, places: Sequence[int], share_read: float
) -> Iterator[CellRows]:
    below_header = (row for row in ragged if row[0] > header.line)
    while part := list(islice(below_header, ROWS_PER_BATCH)):
        yield _ragged_rows(part, header, places, share_read)


def _ragged_rows(ragged: list[tuple[int, str]], header: _Header, places: Sequence[int], share_read: float) -> CellRows:
    """A row that differs from the header only by empty cells at the end is sound. A short one may have been cut off."""
    width, sound, faults = header.width, {}, []
    for line, text in ragged:
        if '"' in text:
            cells = next((row.names for row in _top_rows([text], header.separator)), [text])
        else:
            cells = text.split(header.separator)
        if len(cells) >= width and not "".join(cells[width:]).strip():
            sound[line] = cells
        elif "".join(cells).strip():
            hint = ". A quote may not be closed" if text.count('"') % 2 else ""
            faults.append(Fault(line, f"the header has {width} columns, and this row {len(cells)}{hint}"))
    columns = [_unquoted(pa.array([cells[place] for cells in sound.values()], pa.string())) for place in places]
    return CellRows(np.array(list(sound), np.int64), columns, faults, share_read)


def _unquoted(cells: pa.Array) -> pa.Array:
    for start, wrapped in _WRAPPINGS.items():
        if pc.starts_with(cells, start).true_count:
            cells = pc.replace_substring_regex(cells, wrapped, r"\1")
    return cells
