"""A workbook's sheet as text, read by a process of its own.

Calamine holds a sheet whole, with every empty cell and a copy of a shared text for each use, so a small file can ask
for any amount of memory. Only a process can be given a limit. This one imports no Arrow, and so starts quickly.
"""

import contextlib
import resource
import subprocess
import sys
from collections.abc import Iterator
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, MergedCellsNotSupported

from fleetmeter_producers.imports.headers import HEADER_ROW_MAX, header_score

MEMORY_BYTES_MAX = 3 * 2**30

_ROWS_PER_PART = 65_536


class Unreadable(Exception):
    """Says why."""


class Part(msgspec.Struct):
    lines: list[int]
    # Each is a list of text, left packed since most are never read.
    columns: list[bytes]


class Sheet(msgspec.Struct):
    header: list[str]
    parts: list[Part]


class _Order(msgspec.Struct):
    sheet: str | None
    expected: frozenset[str]
    memory_bytes_max: int


def read_sheet(path: Path, name: str | None, expected: frozenset[str]) -> Sheet:
    """The sheet of that name, or else the one whose header has most of the `expected` spellings."""
    order = msgspec.msgpack.encode(_Order(name, expected, MEMORY_BYTES_MAX))
    done = subprocess.run([sys.executable, "-P", "-m", __name__, path], input=order, capture_output=True, check=False)
    if done.returncode:
        # Rust aborts and Python raises, but both name the cause.
        if b"memory" in done.stderr.lower():
            raise Unreadable(f"the workbook needs over {MEMORY_BYTES_MAX / 2**30:g} GiB of memory. Save it as CSV.")
        raise Unreadable(f"the workbook cannot be read: its reader ended with status {done.returncode}.")
    answer: Sheet | str = msgspec.msgpack.decode(done.stdout, type=Sheet | str)
    if isinstance(answer, str):
        raise Unreadable(answer)
    return answer


def _answer(path: Path, order: _Order) -> Sheet | str:
    try:
        with path.open("rb") as file:
            sheet, header_line = _choose(CalamineWorkbook.from_filelike(file), order)
    except CalamineError as error:
        return f"the workbook cannot be read: {error}"
    except Unreadable as error:
        return str(error)
    rows = ((line, row) for line, row in _filled_rows(sheet) if line >= header_line)
    header, parts = list(map(_text, next(rows)[1])), []
    while part := dict(islice(rows, _ROWS_PER_PART)):
        columns = [msgspec.msgpack.encode(list(map(_text, cells))) for cells in zip(*part.values(), strict=True)]
        parts.append(Part(list(part), columns))
    return Sheet(header, parts)


def _choose(workbook: CalamineWorkbook, order: _Order) -> tuple[CalamineSheet, int]:
    """A sheet, and the line of its header."""
    if order.sheet not in (None, *workbook.sheet_names):
        raise Unreadable(f"there is no sheet {order.sheet!r}, only {workbook.sheet_names}.")
    headers = [
        (header_score(list(map(str, row)), order.expected), sheet, line)
        for sheet in (_load(workbook, name) for name in workbook.sheet_names if order.sheet in (None, name))
        for line, row in enumerate(islice(sheet.iter_rows(), HEADER_ROW_MAX), 1)
    ]
    (known, named), sheet, line = max(headers, key=lambda header: header[0], default=((0, 0), None, 0))
    if sheet is None or not named:
        raise Unreadable("the workbook is empty.")
    if known and len(rivals := list({other.name: None for score, other, _ in headers if score[0] == known})) > 1:
        raise Unreadable(f"several sheets have the columns: {rivals}. Name one with --sheet.")
    return sheet, line


def _load(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _filled_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Those that hold anything, with their lines. A cell that is merged down over several rows holds for each."""
    # Rows come from the sheet's top, but only from the first column that is used.
    margin = sheet.start[1] if sheet.start else 0
    merges = sorted(sheet.merged_cell_ranges or (), reverse=True)
    held: dict[int, tuple[int, Any]] = {}
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for number, row in enumerate(rows):
        while merges and merges[-1][0][0] == number:
            (_, left), (bottom, _) = merges.pop()
            if 0 <= left - margin < len(row):
                held[left - margin] = bottom, row[left - margin]
        for place, (bottom, value) in held.items():
            if number <= bottom:
                row[place] = value
        if row.count("") < len(row):
            yield number + 1, row


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    # A spreadsheet shows 15 digits, and the rest is noise.
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, CellError):
        return value.value
    return value.isoformat() if isinstance(value, date) else str(value)


def _main() -> None:
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Order)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # It is refused where a lower limit is in force, and on macOS.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (order.memory_bytes_max, order.memory_bytes_max))
    sys.stdout.buffer.write(msgspec.msgpack.encode(_answer(Path(sys.argv[1]), order)))


if __name__ == "__main__":
    _main()
