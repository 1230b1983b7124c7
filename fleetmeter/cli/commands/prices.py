from collections.abc import Sequence

import click
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from fleetmeter.cli.changes import open_writer, reason_option
from fleetmeter.cli.file_options import file_options
from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, print_rows, reading, say
lazy from fleetmeter.cli.price_text import effect_lines, optional_time
lazy from fleetmeter.ledgers import billing_of
lazy from fleetmeter_control.operations.list_prices import Adoption
lazy from fleetmeter_control.operations.prices import set_prices
lazy from fleetmeter_control.operations.store import LedgerWriter
lazy from fleetmeter_core.events.finance import Billing
lazy from fleetmeter_core.price_book import PriceBook
lazy from fleetmeter_core.price_changes import PriceChange
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_producers.imports.fields import Layout
lazy from fleetmeter_producers.imports.prices import PriceSheet
lazy from fleetmeter_producers.imports.source import Source
lazy from fleetmeter_warehouse.reports.prices import price_list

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

    with reading(settings) as reader:
        billing = reader.snapshot.billing
        rows = price_list(reader.snapshot.price_book, at=optional_time("--at", at, billing))
    if output_format != "table":
        print_rows(rows, output_format, billing.zone)
    elif len(rows):
        _print_table(rows, billing)
    else:
        click.echo("There is no price. Set one with `fleetmeter provider model`, or see `fleetmeter prices --help`.")


@command.command("import")
@click.option("--from", "start", metavar="WHEN", help="For rows with no valid_from.  [default: now]")
@click.option("--tz", metavar="ZONE", help="The zone of dates and times that name none.  [default: the billing zone]")
@dry_run_option
@reason_option
@with_settings
@file_options
def import_prices(settings: Settings, source: Source, layout: Layout, start: str | None, dry_run: bool) -> None:
    """Store the prices in a CSV file or a workbook: all of them or, if a row is wrong, none.

    The columns are provider, model, and any of tenant, node, valid_from, per_second, per_million_input,
    per_million_cached, per_million_cache_write, per_million_output and above_input_tokens.

    \b
    fleetmeter prices import prices.xlsx --map per_million_input="In, $/1M" --set provider=local --from 2026-12-01
    """

    sheet = PriceSheet(source, layout)
    changes = sheet.changes(optional_time("--from", start, billing_of(settings)))
    with open_writer(settings, dry_run=dry_run) as writer:
        _store(writer, changes)
    if sheet.unread_columns:
        say(f"Columns left out: {', '.join(sheet.unread_columns)}.")


@command.command("adopt")
@click.argument("provider", required=False)
@click.argument("models", nargs=-1)
@click.option("--listed-as", metavar="PROVIDER", help="The list's name for PROVIDER, where yours is another.")
@click.option("--from", "start", metavar="WHEN", help="[default: the model's first call without a price, else now]")
@dry_run_option
@reason_option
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

    if listed_as and not provider:
        raise click.UsageError("--listed-as needs a PROVIDER.")
    with open_writer(settings, dry_run=dry_run) as writer:
        since = optional_time("--from", start, writer.snapshot.billing)
        adoption = Adoption(writer.ledger, provider, models, listed_as, since)
        if adoption.changes:
            _store(writer, adoption.changes)
    say(*adoption.notes)


def _store(writer: LedgerWriter, changes: Sequence[PriceChange]) -> None:

    done = set_prices(writer, changes)
    if done.records:
        _print_table(price_list(PriceBook(done.records), at=None).drop_columns("valid_until"), writer.snapshot.billing)
    say(*effect_lines(done, changes, writer))


def _print_table(rows: pa.Table, billing: Billing) -> None:

    shown = rows.select([name for name in rows.column_names if name != "set_at" and rows[name].null_count < len(rows)])
    for index, name in enumerate(shown.column_names):
        if name.startswith("valid_"):
            shown = shown.set_column(index, name, pc.floor_temporal(shown[name], unit="second"))
    print_rows(shown, "table", billing.zone)
