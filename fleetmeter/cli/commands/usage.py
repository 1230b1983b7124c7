import click

from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import format_option, print_rows, ranged_report
from fleetmeter_core.dimensions import DIMENSION_LIST
lazy from fleetmeter.cli.usage_text import usage_text
lazy from fleetmeter_warehouse.reports.buckets import Bucket
lazy from fleetmeter_warehouse.reports.ranges import TimeRange
lazy from fleetmeter_warehouse.reports.reader import Reader
lazy from fleetmeter_warehouse.reports.selection import Filters, Selection, parse_by
lazy from fleetmeter_warehouse.reports.usage import usage


@click.command("usage")
@click.option("--by", default="tenant,model", show_default=True, help=f"Any of {DIMENSION_LIST}.")
@click.option("--bucket", type=click.Choice(["minute", "hour", "day", "month"]), help="A row for each of these.")
@click.option("--top", type=click.IntRange(1, 10**9), metavar="N", help="Only the N costliest rows.")
@format_option
@with_settings
@ranged_report
@filter_options
def command(
    reader: Reader,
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
        click.echo(usage_text(reader, period, filters, keys, bucket, top))
    else:
        print_rows(usage(reader, Selection(period, filters), keys, bucket, top)[0], output_format, period.zone)
