from datetime import UTC, datetime

import click
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from fleetmeter.cli.books import Books, with_books, with_period
from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.output import format_option, print_rows
from fleetmeter_core.dimensions import DIMENSION_LIST
lazy from fleetmeter_warehouse.reports.ranges import TimeRange
lazy from fleetmeter_warehouse.reports.selection import Filters, Selection
lazy from fleetmeter_warehouse.reports.statements.gpu_cost import READINGS, gpu_cost_report, gpu_work_report

_TABLE_PLACES = {
    "gpu_seconds": 1,
    "idle_gpu_seconds": 1,
    "utilization": 3,
    "cost_per_million_tokens": 4,
    **dict.fromkeys(("measured_utilization", "kwh", "kwh_per_million_tokens"), 3),
    **dict.fromkeys(("unmetered_gpu_seconds", "prompt_gpu_seconds", "decode_gpu_seconds", "equal_gpu_seconds"), 1),
    **dict.fromkeys(("ms_per_prompt_token", "ns_per_prompt_token_pair", "ms_per_step", "us_per_context_token"), 3),
}
_EXPLANATION = """
Busy time goes to the calls by the work that each caused, at rates that are fitted to each server's own calls each hour.
A step makes one token for every running reply, and they share its time. Calls get an equal share instead where they
have no token counts, or their month was closed under that rule."""


@click.command("gpus")
@click.option("--by", help=f"Any of day, {DIMENSION_LIST}.  [default: node]")
@click.option("--explain", is_flag=True, help="Show the work behind each tenant's share, and the fitted rates.")
@format_option
@with_books
@with_period
@filter_options
def command(
    books: Books, period: TimeRange, filters: Filters, by: str | None, explain: bool, output_format: str
) -> None:
    """Show how busy the GPUs were, and what a million tokens really cost.

    Each node's idle time is shared among those who used it. It needs the nodes' costs, from `fleetmeter node`.

    \b
    fleetmeter gpus --since 168h
    fleetmeter gpus --since 2026-12-01 --by node,model --format csv
    fleetmeter gpus --since 2026-12-01 --explain --tenant acme
    """

    path, report = ("/v1/gpu-work", gpu_work_report) if explain else ("/v1/gpu-cost", gpu_cost_report)
    rows = books.report(path, report, Selection(period, filters), by).rows
    if output_format != "table":
        print_rows(rows, output_format, period.zone)
    elif len(rows):
        unmeasured = [name for name in READINGS if name in rows.column_names and rows[name].null_count == len(rows)]
        amounts = dict.fromkeys(("busy_cost", "idle_cost", "cost"), books.billing.currency)
        print_rows(_rounded(rows.drop_columns(unmeasured)), output_format, period.zone, amounts)
        if explain:
            click.echo(_EXPLANATION)
    elif period.since and period.since >= datetime.now(UTC):
        click.echo("This range is in the future. GPU cost counts up to now.")
    elif filters.values:
        click.echo("No GPU cost in this range passes the filters.")
    elif explain:
        click.echo("No call ran on a node with a cost in this range.")
    else:
        click.echo("No node has a cost in this range. Set one with `fleetmeter node NAME --per-gpu-hour 4.40`.")


def _rounded(rows: pa.Table) -> pa.Table:

    for place, name in enumerate(rows.column_names):
        if name in _TABLE_PLACES:
            rows = rows.set_column(place, name, pc.round(rows[name], _TABLE_PLACES[name], "half_up"))
    return rows
