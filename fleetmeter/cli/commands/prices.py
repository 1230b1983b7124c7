import click
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.file_options import upload_options
from fleetmeter.cli.options import common_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter.cli.price_text import effect_lines
lazy from fleetmeter_control.operations.list_prices import adopt_list_prices
lazy from fleetmeter_control.operations.prices import PricesSet, import_prices
lazy from fleetmeter_control.upload import Upload
lazy from fleetmeter_core.events.finance import Billing
lazy from fleetmeter_core.events.prices import Conditions
lazy from fleetmeter_core.price_book import PriceBook
lazy from fleetmeter_warehouse.reports.prices import list_prices, price_list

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
@with_books
def list_(books: Books, at: str | None, output_format: str) -> None:
    """Every model's prices, with their history. As CSV it can be edited and imported again.

    \b
    fleetmeter prices list --at now
    """

    rows, billing = books.report("/v1/prices", list_prices, at).rows, books.billing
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
@with_books
@upload_options
def import_(books: Books, file: Upload, start: str | None, dry_run: bool) -> None:
    """Store the prices in a CSV file or a workbook: all of them or, if a row is wrong, none.

    The columns are provider, model, and any of tenant, node, valid_from, per_second, per_million_input,
    per_million_cached, per_million_cache_write, per_million_output, other_rates and currency. A row with a
    service_tier, a region, hours or above_input_tokens is a tier.

    \b
    fleetmeter prices import prices.xlsx --map per_million_input="In, $/1M" --set provider=local --from 2026-12-01
    """

    _print_effect(books.perform(import_prices, file=file, from_=start), books.billing, dry_run)


@command.command("adopt")
@click.argument("provider", required=False)
@click.argument("models", nargs=-1)
@click.option("--listed-as", metavar="PROVIDER", help="The list's name for PROVIDER, where yours is another.")
@click.option("--same-as", metavar="MODEL", help="The model that these deployments run.")
@click.option("--from", "from_", metavar="WHEN", help="[default: the model's first call without a price, else now]")
@dry_run_option
@reason_option
@with_books
def adopt(books: Books, models: tuple[str, ...], dry_run: bool, **options: str | None) -> None:
    """Take cloud models' list prices from the genai-prices package, offline, with all their rates and tiers.

    Without MODELS it prices the remote calls that have no price.

    \b
    fleetmeter prices adopt
    fleetmeter prices adopt anthropic claude-sonnet-4-5 --from 2026-12-01
    """

    done = books.perform(adopt_list_prices, models=models, **options)
    if done.records or models:
        _print_effect(done, books.billing, dry_run)
    else:
        say(*done.notes)


def _print_effect(done: PricesSet, billing: Billing, dry_run: bool) -> None:
    if done.records:
        _print_table(price_list(PriceBook(done.records), at=None).drop_columns("valid_until"), billing)
    say(*effect_lines(done, billing, dry_run=dry_run))


def _print_table(rows: pa.Table, billing: Billing) -> None:
    # What tells a tier from its price stands before the rates.
    leading = rows.column_names[: rows.column_names.index("above_input_tokens")]
    names = dict.fromkeys((*leading, *Conditions._fields, *rows.column_names))
    shown = rows.select([name for name in names if name != "set_at" and rows[name].null_count < len(rows)])
    for index, name in enumerate(shown.column_names):
        if name.startswith("valid_"):
            shown = shown.set_column(index, name, pc.floor_temporal(shown[name], unit="second"))
    print_rows(shown, "table", billing.zone)
