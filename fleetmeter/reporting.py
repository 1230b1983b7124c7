"""What the report commands share: their options, a reader, and printing rows."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from fleetmeter.options import Command

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    import pyarrow as pa

    from fleetmeter_core.settings import Settings
    from fleetmeter_warehouse.reports.reader import Reader

# What could move a terminal's cursor, or reorder the text around it.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

format_option = click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table", show_default=True
)


def range_options(since: str | None = None) -> Callable[[Command], Command]:
    """--since, --until and --tz, which the command gets as `period`. It goes right below `with_settings`."""

    def decorate(function: Command) -> Command:
        @click.option("--since", default=since, show_default=True, metavar="WHEN", help="A date, a time, or 168h.")
        @click.option("--until", metavar="WHEN", help="Where the range ends, itself not included.")
        @click.option("--tz", metavar="ZONE", help="Such as Europe/Budapest.  [default: the billing zone]")
        @functools.wraps(function)
        def run(settings: Settings, since: str | None, until: str | None, tz: str | None, **options: Any) -> Any:
            from fleetmeter_warehouse.reports.ranges import parse_range

            return function(settings, period=parse_range(since, until, tz or settings.billing.timezone), **options)

        return run

    return decorate


@contextlib.contextmanager
def reading(settings: Settings) -> Iterator[Reader]:
    """A reader of the newest snapshot, with no limits."""
    from fleetmeter.ledgers import open_ledger, unread_events_note
    from fleetmeter_warehouse.reports.reader import Database, Reader

    with Reader(Database(open_ledger(settings))) as reader:
        if note := unread_events_note(settings, reader.snapshot):
            click.echo(note, err=True)
        yield reader


def print_rows(rows: pa.Table, output_format: str, zone: ZoneInfo) -> None:
    from fleetmeter_warehouse.reports.formats import to_csv, to_json

    if output_format == "table":
        click.echo(table_text(rows, zone))
        return
    output = to_csv(rows, zone) if output_format == "csv" else to_json(rows, zone) + b"\n"
    if sys.stdout.isatty():
        click.echo("\n".join(map(harmless, re.split("\r?\n", output.decode().rstrip("\r\n")))))
    else:
        click.echo(output, nl=False)


def table_text(rows: pa.Table, zone: ZoneInfo) -> str:
    """Aligned columns that are never cut or wrapped, with the numbers to the right."""
    from rich.cells import cell_len

    from fleetmeter_warehouse.reports.formats import is_numeric, plain_rows

    columns = list(zip(*plain_rows(rows, zone), strict=True)) or [()] * rows.num_columns
    padded = []
    for column, values in zip(rows.schema, columns, strict=True):
        numeric = is_numeric(column.type)
        cells = [harmless(column.name), *(_numbers(values) if numeric else map(_text, values))]
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        gaps = (" " * (width - cell_len(cell)) for cell in cells)
        padded.append([gap + cell if numeric else cell + gap for gap, cell in zip(gaps, cells, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def harmless(text: str) -> str:
    """Users' text for a terminal: on one line, with its control characters spelt out."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _text(value: object) -> str:
    from fleetmeter_warehouse.reports.formats import cell_text

    return "-" if value is None else harmless(cell_text(value))


def _numbers(values: tuple[Any, ...]) -> list[str]:
    """With as many places as the column needs. Only floats are rounded, to six figures."""
    from decimal import Decimal

    def exact(value: Any) -> Decimal:
        return Decimal(f"{value:.6g}" if isinstance(value, float) and abs(value) < 1e5 else str(value))

    numbers = [None if value is None else exact(value) for value in values]
    places = max((len(f"{number:f}".partition(".")[2].rstrip("0")) for number in numbers if number), default=0)
    if any(isinstance(value, str) for value in values):
        places = max(places, 2)
    return ["-" if number is None else f"{number:,.{places}f}" for number in numbers]
