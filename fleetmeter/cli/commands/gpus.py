from typing import TYPE_CHECKING

import click

from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import format_option, print_rows, ranged_report
from fleetmeter_core.dimensions import DIMENSION_LIST

if TYPE_CHECKING:
    import pyarrow as pa

    from fleetmeter_warehouse.reports.ranges import TimeRange
    from fleetmeter_warehouse.reports.reader import Reader
    from fleetmeter_warehouse.reports.selection import Filters

_TABLE_PLACES = {
    "gpu_seconds": 1,
    "idle_gpu_seconds": 1,
    "utilization": 3,
    "busy_cost": 2,
    "idle_cost": 2,
    "cost": 2,
    "cost_per_million_tokens": 4,
}


@click.command("gpus")
@click.option("--by", default="node", show_default=True, help=f"Any of day, {DIMENSION_LIST}.")
@format_option
@with_settings
@ranged_report
@filter_options
def command(reader: "Reader", period: "TimeRange", filters: "Filters", by: str, output_format: str) -> None:
    """Show how busy the GPUs were, and what a million tokens really cost.

    Each node's idle time is shared among those who used it. It needs the nodes' costs, from `fleetmeter node`.

    \b
    fleetmeter gpus --since 168h
    fleetmeter gpus --since 2026-12-01 --by node,model --format csv
    """
    from fleetmeter_warehouse.reports.selection import Selection, parse_by
    from fleetmeter_warehouse.reports.statements.gpu_cost import GROUPS, gpu_cost

    rows = gpu_cost(reader, Selection(period, filters), parse_by(by, GROUPS))
    if output_format != "table":
        print_rows(rows, output_format, period.zone)
    elif len(rows):
        print_rows(_rounded(rows), output_format, period.zone)
    elif filters.values:
        click.echo("No GPU cost in this range passes the filters.")
    else:
        click.echo("No node has a cost in this range. Set one with `fleetmeter node NAME --per-gpu-hour 4.40`.")


def _rounded(rows: "pa.Table") -> "pa.Table":
    import pyarrow.compute as pc

    for name, places in _TABLE_PLACES.items():
        rows = rows.set_column(rows.column_names.index(name), name, pc.round(rows[name], places, "half_up"))
    return rows
