import click

from fleetmeter.cli.books import Books, with_books, with_period
from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.output import format_option, print_rows
from fleetmeter_core.dimensions import DIMENSION_LIST
lazy from fleetmeter.cli.usage_text import usage_text
lazy from fleetmeter_warehouse.reports.buckets import Bucket
lazy from fleetmeter_warehouse.reports.ranges import TimeRange
lazy from fleetmeter_warehouse.reports.selection import Filters, Selection, parse_by
lazy from fleetmeter_warehouse.reports.usage import usage_with_total


@click.command("usage")
@click.option("--by", default="tenant,model", show_default=True, help=f"Any of {DIMENSION_LIST}.")
@click.option("--bucket", type=click.Choice(["minute", "hour", "day", "month"]), help="A row for each of these.")
@click.option("--top", type=click.IntRange(1, 10**9), metavar="N", help="Only the N costliest rows.")
@format_option
@with_books
@with_period
@filter_options
def command(
    books: Books,
    period: TimeRange,
    by: str,
    bucket: Bucket | None,
    top: int | None,
    output_format: str,
    filters: Filters,
) -> None:
    """Show calls, tokens and cost, and how fast each model ran.

    \b
    fleetmeter usage --since 168h
    fleetmeter usage --by user,tag.project --tag env=prod
    fleetmeter usage --since 2026-12-01 --by job --tenant acme --bucket day --format csv
    """

    keys = parse_by(by)
    if output_format == "table":
        click.echo(usage_text(books, period, filters, keys, bucket, top))
    else:
        answer = books.report("/v1/usage", usage_with_total, Selection(period, filters), keys, bucket, top)
        print_rows(answer.rows, output_format, period.zone)
