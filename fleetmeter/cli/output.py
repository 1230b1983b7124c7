"""What the report commands share: --format, and printing rows."""

import re
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any
lazy from decimal import Decimal
lazy from zoneinfo import ZoneInfo

import click
lazy import pyarrow as pa
lazy from rich.cells import cell_len

lazy from fleetmeter_core.text import money_text
lazy from fleetmeter_warehouse.reports.formats import cell_text, csv_parts, is_numeric, json_parts, plain_rows

# What could move a terminal's cursor, or reorder the text around it.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

# The columns that hold sums of money, each with its currency. A table rounds them, and other formats do not.
type Amounts = Mapping[str, str]

FORMATS = ("table", "csv", "json")

format_option = click.option(
    "--format", "output_format", type=click.Choice(FORMATS), default="table", show_default=True
)


def print_rows(
    rows: pa.Table | pa.RecordBatchReader, output_format: str, zone: ZoneInfo, amounts: Amounts | None = None
) -> None:
    """CSV and JSON can be printed from a stream of any length."""

    if output_format == "table":
        click.echo(table_text(rows, zone, amounts))
        return
    for part in csv_parts(rows, zone) if output_format == "csv" else chain(json_parts(rows, zone), [b"\n"]):
        # A file or a pipe gets the text as it is.
        click.echo(harmless_lines(part.decode()) if sys.stdout.isatty() else part, nl=False)


def table_text(rows: pa.Table, zone: ZoneInfo, amounts: Amounts | None = None) -> str:
    """Aligned columns that are never cut or wrapped, with the numbers to the right."""

    columns = list(zip(*plain_rows(rows, zone), strict=True)) or [()] * rows.num_columns
    padded = []
    for column, values in zip(rows.schema, columns, strict=True):
        numeric = is_numeric(column.type)
        if currency := (amounts or {}).get(column.name):
            cells = [column.name, *_amounts(values, currency)]
        else:
            cells = [harmless(column.name), *(_numbers(values) if numeric else map(_text, values))]
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        gaps = (" " * (width - cell_len(cell)) for cell in cells)
        padded.append([gap + cell if numeric else cell + gap for gap, cell in zip(gaps, cells, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def harmless(text: str) -> str:
    """Users' text for a terminal: on one line, with its control characters spelt out."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def say(*lines: str, err: bool = False) -> None:
    """Print lines that may hold users' text."""
    for line in lines:
        click.echo(harmless(line), err=err)


def harmless_lines(text: str) -> str:
    return "\n".join(map(harmless, re.split("\r?\n", text)))


def _text(value: object) -> str:

    return "-" if value is None else harmless(cell_text(value))


def _amounts(values: tuple[Any, ...], currency: str) -> list[str]:
    """With their decimal points in line, since one below a cent has more places."""
    texts = ["-" if value is None else money_text(Decimal(value), currency) for value in values]
    tails = [len(text) - len(text.partition(".")[0]) for text in texts]
    longest = max(tails, default=0)
    return [text if text == "-" else text + " " * (longest - tail) for text, tail in zip(texts, tails, strict=True)]


def _numbers(values: tuple[Any, ...]) -> list[str]:
    """With as many places as the column needs. Only floats are rounded, to six figures or two places."""

    def exact(value: Any) -> Decimal:
        return Decimal((f"{value:.6g}" if abs(value) < 1e4 else f"{value:.2f}") if isinstance(value, float) else value)

    if any(isinstance(value, float) and value and not 1e-9 < abs(value) < 1e18 for value in values):
        return list(map(_text, values))
    numbers = [None if value is None else exact(value) for value in values]
    places = max((len(f"{number:f}".partition(".")[2].rstrip("0")) for number in numbers if number), default=0)
    if any(isinstance(value, str) and "." in value for value in values):
        places = max(places, 2)
    return ["-" if number is None else f"{number:,.{places}f}" for number in numbers]
