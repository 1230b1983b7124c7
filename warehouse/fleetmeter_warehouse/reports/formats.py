"""Rows as JSON, CSV and Arrow. Money is never a float, and times are in the zone that was asked for."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_warehouse.schema import COUNTS, TAGS

type Rows = pa.Table | pa.RecordBatchReader

# Python's other threads get no turn while one batch is converted.
ARROW_FIELDS_KEY = b"fleetmeter"
ROWS_PER_BATCH = 1_000
_SECONDS_PLACES = 6
# A whole amount, such as one in yen, is told from a whole count by this precision.
_WHOLE_MONEY = pa.decimal128(37, 0)
# A terminal or a parser would act on these. Tabs and line ends are safe inside CSV's quotes.
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")

encode_json = msgspec.json.Encoder(decimal_format="number").encode


def money_type(places: int) -> pa.DataType:
    """For amounts that are rounded to a currency's minor unit."""
    return pa.decimal128(38, places) if places else _WHOLE_MONEY


def to_json(rows: pa.Table, zone: ZoneInfo) -> bytes:
    return b"".join(json_parts(rows, zone))


def to_csv(rows: pa.Table, zone: ZoneInfo) -> bytes:
    return b"".join(csv_parts(rows, zone))


def json_parts(rows: Rows, zone: ZoneInfo) -> Iterator[bytes]:
    """An array of row objects."""
    names, opening = _distinct(rows.schema.names), b"["
    for columns in _batches(rows, zone):
        yield opening + encode_json([dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)])[1:-1]
        opening = b","
    yield b"]" if opening == b"," else b"[]"


def csv_parts(rows: Rows, zone: ZoneInfo) -> Iterator[bytes]:
    yield _csv_lines([map(spreadsheet_text, rows.schema.names)])
    numeric = [is_numeric(column.type) for column in rows.schema]
    for columns in _batches(rows, zone):
        cells = (
            map(cell_text, values) if is_number else map(spreadsheet_text, map(cell_text, values))
            for values, is_number in zip(columns, numeric, strict=True)
        )
        yield _csv_lines(zip(*cells, strict=True))


def to_arrow(rows: pa.Table, zone: ZoneInfo, fields: dict[str, Any] | None = None) -> bytes:
    """The IPC stream format, with `fields` as JSON in its metadata."""
    rows = pa.table([_in_zone(column, zone) for column in rows.columns], rows.column_names)
    rows = rows.replace_schema_metadata({ARROW_FIELDS_KEY: encode_json(fields)} if fields else None)
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def plain_rows(rows: pa.Table, zone: ZoneInfo) -> Iterator[tuple[Any, ...]]:
    for columns in _batches(rows, zone):
        yield from zip(*columns, strict=True)


def spreadsheet_text(text: str) -> str:
    """With an apostrophe in front of what a spreadsheet would run as a formula, and control characters spelt out."""
    if not text.isprintable():
        text = _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"'{text}" if _FORMULA.match(text) else text


def cell_text(value: object) -> str:
    """A value as JSON has it, less the quotes around text. Null is empty."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Decimal):
        return f"{value:f}"
    return repr(value) if type(value) in (int, float) else encode_json(value).decode().strip('"')


def is_numeric(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type))


def _csv_lines(rows: Iterable[Iterable[str]]) -> bytes:
    output = io.StringIO()
    csv.writer(output).writerows(rows)
    return output.getvalue().encode()


def _batches(rows: Rows, zone: ZoneInfo) -> Iterator[list[list[Any]]]:
    names = rows.schema.names
    for batch in rows.to_batches(ROWS_PER_BATCH) if isinstance(rows, pa.Table) else rows:
        if len(batch):
            yield [_values(name, column, zone) for name, column in zip(names, batch.columns, strict=True)]


def _values(name: str, column: pa.Array, zone: ZoneInfo) -> list[Any]:
    values: list[Any]
    if pa.types.is_timestamp(column.type) and column.type.tz:
        # Making a time costs twenty times as much as looking it up, and buckets repeat.
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        times = [time and time.astimezone(zone) for time in encoded.dictionary.to_pylist()]
        return [times[index] for index in encoded.indices.to_pylist()]
    if pa.types.is_interval(column.type):
        return [span and _interval_text(*span) for span in column.to_pylist()]
    if column.type in (TAGS, COUNTS):
        return [None if entries is None else dict(entries) for entries in column.to_pylist()]
    if not pa.types.is_decimal(column.type):
        values = column.to_pylist()
        return values
    texts = column.cast(pa.string()).to_pylist()
    # Seconds and whole sums are exact too, but they are not money. A name alone never makes a number of an amount.
    is_count = not column.type.scale and column.type != _WHOLE_MONEY
    if is_count or (column.type.scale == _SECONDS_PLACES and "seconds" in name):
        return [text and Decimal(text) for text in texts]
    return [f"{Decimal(text):f}" if text and "E" in text else text for text in texts]


def _interval_text(months: int, days: int, nanoseconds: int) -> str:
    span = timedelta(days=days, microseconds=nanoseconds // 1000)
    return f"{months} months, " * bool(months) + "-" * (span.days < 0) + str(abs(span))


def _distinct(names: list[str]) -> list[str]:
    """SQL lets two columns share a name, and a JSON object would keep one."""
    earlier: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(f"{name}:{earlier[name]}" if earlier[name] else name)
        earlier[name] += 1
    return distinct


def _in_zone(column: pa.ChunkedArray, zone: ZoneInfo) -> pa.ChunkedArray:
    zoned = pa.types.is_timestamp(column.type) and column.type.tz
    return column.cast(pa.timestamp(column.type.unit, zone.key)) if zoned else column
