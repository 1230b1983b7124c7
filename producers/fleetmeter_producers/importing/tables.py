"""Any file as a `Table`. Its first bytes tell its format, whatever it is called."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, MergedCellsNotSupported

from fleetmeter_producers.importing.delimited import delimited_table
from fleetmeter_producers.importing.source import (
    HEADER_ROW_MAX,
    ROWS_PER_BATCH,
    Fault,
    Rows,
    Source,
    Table,
    header_score,
)

_PARQUET_MARK = b"PAR1"
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_DEPTH_MAX = 4
_JSON_COLUMNS_MAX = 10_000

# Numbers with a fraction stay text, so that no float comes between a price and its digits.
_decode_object = msgspec.json.Decoder(dict[str, Any], float_hook=str).decode


def open_table(source: Source, expected: frozenset[str]) -> Table:
    """`expected` holds the spellings of the column names that would make a row the header."""
    if _mark(source) == _PARQUET_MARK:
        return _parquet_table(source)
    if _mark(source) in _WORKBOOK_MARKS:
        return _workbook_table(source, expected)
    return _json_table(source) if first_objects(source) else delimited_table(source, expected)


def first_objects(source: Source) -> list[dict[str, Any]]:
    """The objects at the top of a JSON Lines file, and none for any other format."""
    if _mark(source) in (_PARQUET_MARK, *_WORKBOOK_MARKS):
        return []
    top = [line.strip() for line, _ in islice(source.text_lines("replace"), HEADER_ROW_MAX) if not line.isspace()]
    if top and (top[0] in ("{", "[") or top[0].startswith("[{")):
        raise source.refusal("this is one JSON document, not JSON Lines. `jq -c '.[]'` puts each row on a line.")
    return [row for row in map(_object, top) if row is not None]


def _mark(source: Source) -> bytes:
    if source.path.exists() and not source.path.is_file():
        raise source.refusal("a pipe cannot be imported, since it is read more than once. Save it as a file.")
    with source.path.open("rb") as file:
        return file.read(4)


def _object(line: str) -> dict[str, Any] | None:
    try:
        return _decode_object(line)
    except (ValueError, RecursionError):
        return None


def _json_table(source: Source) -> Table:
    # A field may first appear on the last line.
    names: dict[str, None] = {}
    for line, _ in source.text_lines():
        names |= dict.fromkeys(_flattened(_object(line) or {}))
        if len(names) > _JSON_COLUMNS_MAX:
            raise source.refusal(f"its lines have over {_JSON_COLUMNS_MAX:,} different fields.")
    return Table(list(names), partial(_read_json, source, list(names)))


def _flattened(row: dict[str, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """With names such as `usage.prompt_tokens`."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if type(value) is dict and depth < _JSON_DEPTH_MAX:
            flat |= _flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = value
    return flat


def _read_json(source: Source, header: list[str], places: Sequence[int]) -> Iterator[Rows]:
    names = [header[place] for place in places]
    numbered = enumerate(source.text_lines(), 1)
    while True:
        rows, faults, share_read = {}, [], None
        for number, (line, share_read) in islice(numbered, ROWS_PER_BATCH):  # noqa: B007
            if (row := _object(line)) is not None:
                rows[number] = list(map(_flattened(row).get, names))
            elif not line.isspace():
                faults.append(Fault(number, "the line is not a JSON object, or is nested too deeply"))
        if share_read is None:
            return
        yield _as_text(rows, len(names), faults, share_read)


def _as_text(rows: dict[int, list[Any]], width: int, faults: list[Fault], share_read: float) -> Rows:
    columns = [pa.array([_text(row[place]) for row in rows.values()], pa.string()) for place in range(width)]
    return Rows(np.array(list(rows), np.int64), columns, faults, share_read)


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    # A spreadsheet shows 15 digits, and the rest is noise.
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, CellError):
        return value.value
    return value.isoformat() if isinstance(value, date) else str(value)


def _parquet_table(source: Source) -> Table:
    try:
        parquet = pq.ParquetFile(source.path)
    except pa.ArrowInvalid as error:
        raise source.refusal(f"the Parquet file is damaged: {error}") from None
    header = _leaves(parquet.schema_arrow.empty_table()).column_names

    def read(places: Sequence[int]) -> Iterator[Rows]:
        names, rows_read = [header[place] for place in places], 0
        for batch in parquet.iter_batches(ROWS_PER_BATCH, columns=names):
            leaves = _leaves(pa.table(batch))
            lines = np.arange(1, len(batch) + 1) + rows_read
            rows_read += len(batch)
            columns = [_parquet_cells(source, name, leaves[name].combine_chunks()) for name in names]
            yield Rows(lines, columns, (), rows_read / parquet.metadata.num_rows)

    return Table(header, read)


def _leaves(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(column.type) for column in table.schema):
        table = table.flatten()
    return table


def _parquet_cells(source: Source, name: str, values: pa.Array) -> pa.Array:
    try:
        return values.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise source.refusal(f"column {name!r} holds {values.type}, which no field can take.") from None


def _workbook_table(source: Source, expected: frozenset[str]) -> Table:
    try:
        with source.path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        if source.sheet not in (None, *workbook.sheet_names):
            raise source.refusal(f"there is no sheet {source.sheet!r}, only {workbook.sheet_names}.")
        names = [name for name in workbook.sheet_names if source.sheet in (None, name)]
        sheets = [_sheet(workbook, name) for name in names]
    except CalamineError as error:
        raise source.refusal(f"the workbook cannot be read: {error}") from None
    headers = [(sheet, *_sheet_header(sheet, expected)) for sheet in sheets]
    sheet, score, header_row = max(headers, key=lambda header: header[1])
    if not score[1]:
        raise source.refusal("the workbook is empty.")
    if len(rivals := [other.name for other, other_score, _ in headers if other_score[0] == score[0]]) > 1 and score[0]:
        raise source.refusal(f"several sheets have the columns: {rivals}. Name one with --sheet.")
    rows = _filled_rows(sheet)

    def read(places: Sequence[int]) -> Iterator[Rows]:
        for start in range(header_row + 1, len(rows), ROWS_PER_BATCH):
            part = enumerate(rows[start : start + ROWS_PER_BATCH], start + 1)
            cells = {line: [row[place] for place in places] for line, row in part}
            yield _as_text(cells, len(places), [], (start + len(cells)) / len(rows))

    return Table([_text(cell) or "" for cell in rows[header_row]], read)


def _sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _sheet_header(sheet: CalamineSheet, expected: frozenset[str]) -> tuple[tuple[int, int], int]:
    top = sheet.to_python(skip_empty_area=False, nrows=HEADER_ROW_MAX)
    scores = [header_score([str(cell) for cell in row], expected) for row in top] or [(0, 0)]
    return max(scores), scores.index(max(scores))


def _filled_rows(sheet: CalamineSheet) -> list[list[Any]]:
    """A cell that is merged down over several rows holds for each of them."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows
