from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from fleetmeter.cli.file_options import file_options
from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, print_rows, reading, say

if TYPE_CHECKING:
    import pyarrow as pa

    from fleetmeter_control.operations.store import Writer
    from fleetmeter_core.price_changes import PriceChange
    from fleetmeter_core.settings import Settings
    from fleetmeter_producers.imports.fields import Layout
    from fleetmeter_producers.imports.source import Source

dry_run_option = click.option("--dry-run", is_flag=True, help="Show the prices, and store nothing.")


@click.group("prices")
@common_options
def command() -> None:
    """List prices, import a price list, or adopt cloud providers' list prices.

    \b
    fleetmeter prices list
    fleetmeter prices import prices.xlsx
    fleetmeter prices adopt
    """


@command.command("list")
@click.option("--at", metavar="WHEN", help="Only the prices that hold then, such as now or 2026-12-01.")
@format_option
@with_settings
def list_prices(settings: Settings, at: str | None, output_format: str) -> None:
    """Every model's prices, with their history. As CSV it can be edited and imported again.

    \b
    fleetmeter prices list --at now
    """
    from fleetmeter_warehouse.reports.prices import price_list
    from fleetmeter_warehouse.reports.ranges import parse_time

    time = None if at is None else parse_time("--at", at, settings.billing.zone, datetime.now(UTC))
    with reading(settings) as reader:
        rows = price_list(reader.snapshot.price_book, at=time)
    if output_format != "table":
        print_rows(rows, output_format, settings.billing.zone)
    elif len(rows):
        _print_table(rows, settings)
    else:
        click.echo("There is no price. Set one with `fleetmeter provider model`, or see `fleetmeter prices --help`.")


@command.command("import")
@click.option("--from", "start", metavar="WHEN", help="For rows with no valid_from.  [default: now]")
@click.option("--tz", metavar="ZONE", help="The zone of dates and times that name none.  [default: the billing zone]")
@dry_run_option
@with_settings
@file_options
def import_prices(settings: Settings, source: Source, layout: Layout, start: str | None, dry_run: bool) -> None:
    """Store the prices in a CSV file or a workbook: all of them or, if a row is wrong, none.

    The columns are provider, model, and any of tenant, node, valid_from, per_second, per_million_input,
    per_million_cached, per_million_cache_write, per_million_output and above_input_tokens.

    \b
    fleetmeter prices import prices.xlsx --map per_million_input="In, $/1M" --set provider=local --from 2026-12-01
    """
    from fleetmeter.cli.price_effects import start_time
    from fleetmeter_control.operations.store import Writer
    from fleetmeter_producers.imports.prices import PriceSheet

    sheet = PriceSheet(source, layout)
    changes = sheet.changes(start_time(start, settings))
    with Writer(settings) as writer:
        _store(writer, changes, settings, dry_run)
    if sheet.unread_columns:
        say(f"Columns left out: {', '.join(sheet.unread_columns)}.")


@command.command("adopt")
@click.argument("provider", required=False)
@click.argument("models", nargs=-1)
@click.option("--listed-as", metavar="PROVIDER", help="The list's name for PROVIDER, where yours is another.")
@click.option("--from", "start", metavar="WHEN", help="[default: the model's first call without a price, else now]")
@dry_run_option
@with_settings
def adopt(
    settings: Settings,
    provider: str | None,
    models: tuple[str, ...],
    listed_as: str | None,
    start: str | None,
    dry_run: bool,
) -> None:
    """Take cloud models' list prices from the genai-prices package, offline, with cache rates and tiers.

    Without MODELS it prices the remote calls that have no price, and no call that has one changes.

    \b
    fleetmeter prices adopt
    fleetmeter prices adopt anthropic claude-sonnet-4-5 --from 2026-12-01
    """
    from fleetmeter.cli.adoption import Adoption
    from fleetmeter.cli.price_effects import start_time
    from fleetmeter_control.operations.store import Writer

    if listed_as and not provider:
        raise click.UsageError("--listed-as needs a PROVIDER.")
    with Writer(settings) as writer:
        adoption = Adoption(writer.step.ledger, settings, provider, models, listed_as, start_time(start, settings))
        if adoption.changes:
            _store(writer, adoption.changes, settings, dry_run)
    say(*adoption.notes)


def _store(writer: Writer, changes: Sequence[PriceChange], settings: Settings, dry_run: bool) -> None:
    from fleetmeter.cli.price_effects import store_prices
    from fleetmeter_core.price_book import PriceBook
    from fleetmeter_warehouse.reports.prices import price_list

    records, effects = store_prices(writer, changes, settings, dry_run=dry_run)
    if records:
        _print_table(price_list(PriceBook(records), at=None).drop_columns("valid_until"), settings)
    say(*effects)


def _print_table(rows: pa.Table, settings: Settings) -> None:
    import pyarrow.compute as pc

    shown = rows.select([name for name in rows.column_names if name != "set_at" and rows[name].null_count < len(rows)])
    for index, name in enumerate(shown.column_names):
        if name.startswith("valid_"):
            shown = shown.set_column(index, name, pc.floor_temporal(shown[name], unit="second"))
    print_rows(shown, "table", settings.billing.zone)
