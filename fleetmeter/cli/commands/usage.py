from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import format_option, print_rows, range_options, reading

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings
    from fleetmeter_warehouse.reports.buckets import Bucket
    from fleetmeter_warehouse.reports.ranges import TimeRange


@click.command("usage")
@click.option(
    "--by", default="tenant,model", show_default=True, help="Any of tenant, job, node, provider, model, outcome."
)
@click.option("--bucket", type=click.Choice(["minute", "hour", "day", "month"]), help="A row for each of these.")
@click.option("--top", type=click.IntRange(1, 10**9), metavar="N", help="Only the N costliest rows.")
@click.option("--tenant", multiple=True, help="Only this tenant. Each filter may be repeated.")
@click.option("--job", multiple=True, help="Only this job.")
@click.option("--node", multiple=True, help="Only this node.")
@click.option("--provider", multiple=True, help="Only this provider.")
@click.option("--model", multiple=True, help="Only this model.")
@click.option("--outcome", multiple=True, help="Only this outcome, such as ok or error.")
@format_option
@with_settings
@range_options()
def command(
    settings: "Settings",
    period: "TimeRange",
    by: str,
    bucket: "Bucket | None",
    top: int | None,
    output_format: str,
    **given: tuple[str, ...],
) -> None:
    """Show calls, tokens and cost, and how fast each model ran.

    \b
    fleetmeter usage --since 168h
    fleetmeter usage --since 2026-12-01 --by job --tenant acme --bucket day --format csv
    """
    from fleetmeter.cli.usage_text import usage_text
    from fleetmeter_warehouse.reports.selection import DIMENSIONS, Filters, Selection, parse_list
    from fleetmeter_warehouse.reports.usage import usage

    keys, filters = parse_list("by", by, DIMENSIONS), Filters.of(given)
    with reading(settings) as reader:
        if output_format == "table":
            click.echo(usage_text(reader, period, filters, keys, bucket, top))
        else:
            print_rows(usage(reader, Selection(period, filters), keys, bucket, top)[0], output_format, period.zone)
