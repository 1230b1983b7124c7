from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import format_option, print_rows, range_options, reading

if TYPE_CHECKING:
    import pyarrow as pa

    from fleetmeter_core.settings import Settings
    from fleetmeter_warehouse.reports.ranges import TimeRange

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
@click.option("--by", default="node", show_default=True, help="Any of day, node, tenant, model.")
@format_option
@with_settings
@range_options()
def command(settings: "Settings", period: "TimeRange", by: str, output_format: str) -> None:
    """Show how busy the GPUs were, and what a million tokens really cost.

    Each node's idle time is shared among those who used it. It needs the nodes' costs, from `fleetmeter node`.

    \b
    fleetmeter gpus --since 168h
    fleetmeter gpus --since 2026-12-01 --by node,model --format csv
    """
    from fleetmeter_warehouse.reports.selection import parse_list
    from fleetmeter_warehouse.reports.statements.gpu_cost import DIMENSIONS, gpu_cost

    keys = parse_list("by", by, DIMENSIONS)
    with reading(settings) as reader:
        rows = gpu_cost(reader, period, keys)
    if output_format != "table":
        print_rows(rows, output_format, period.zone)
    elif len(rows):
        print_rows(_rounded(rows), output_format, period.zone)
    else:
        click.echo("No node has a cost in this range. Set one with `fleetmeter node NAME --per-gpu-hour 4.40`.")


def _rounded(rows: "pa.Table") -> "pa.Table":
    import pyarrow.compute as pc

    for name, places in _TABLE_PLACES.items():
        rows = rows.set_column(rows.column_names.index(name), name, pc.round(rows[name], places, "half_up"))
    return rows
