"""Any file as a `Table`. Its first bytes tell its format, whatever it is called."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from fleetmeter_producers.imports.delimited import delimited_table
from fleetmeter_producers.imports.json_lines import is_json_lines, json_table
from fleetmeter_producers.imports.parquet import parquet_table
from fleetmeter_producers.imports.sheets import Unreadable, read_sheet
from fleetmeter_producers.imports.source import CellRows, Source, Table


def open_table(source: Source, expected: frozenset[str]) -> Table:
    """`expected` holds the spellings of the column names that would make a row the header."""
    if source.format == "parquet":
        return parquet_table(source)
    if source.format == "workbook":
        return _workbook_table(source, expected)
    return json_table(source) if is_json_lines(source) else delimited_table(source, expected)


def _workbook_table(source: Source, expected: frozenset[str]) -> Table:
    try:
        sheet = read_sheet(source.path, source.sheet, expected)
    except Unreadable as error:
        raise source.refusal(str(error)) from None

    def read(places: Sequence[int]) -> Iterator[CellRows]:
        for count, part in enumerate(sheet.parts, 1):
            columns = [pa.array(msgspec.msgpack.decode(part.columns[place]), pa.string()) for place in places]
            yield CellRows(np.array(part.lines, np.int64), columns, (), count / len(sheet.parts))

    return Table(sheet.header, read)
