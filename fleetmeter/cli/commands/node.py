from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings


@click.command("node")
@click.argument("name")
@click.option("--per-gpu-hour", metavar="AMOUNT", help="What one GPU costs for an hour, busy or not.")
@click.option(
    "--gpus", type=click.IntRange(1, 100_000), metavar="N", help="How many it has.  [default: as before, or 1]"
)
@click.option("--from", "since", metavar="WHEN", help="A date or a time in the billing zone.  [default: now]")
@click.option("--until", metavar="WHEN", help="When the node stops costing anything.")
@with_settings
def command(
    settings: "Settings", name: str, per_gpu_hour: str | None, gpus: int | None, since: str | None, until: str | None
) -> None:
    """Record what a node's hardware costs, and show its history.

    A record holds until the node's next one. Another with the same --from corrects it.

    \b
    fleetmeter node gpu-1 --per-gpu-hour 4.40 --gpus 8 --from 2026-12-01
    fleetmeter node gpu-1 --until 2027-03-01
    """
    from fleetmeter.cli.near_misses import near_misses
    from fleetmeter.cli.node_costs import history_lines, node_record
    from fleetmeter.ledgers import open_ledger
    from fleetmeter_control.operations.store import Writer
    from fleetmeter_core.events.finance import NodeCost

    if (per_gpu_hour, gpus, since, until) == (None,) * 4:
        ledger = open_ledger(settings)
    else:
        with Writer(settings) as writer:
            ledger = writer.step.ledger
            costs = ledger.snapshot().controls(NodeCost)
            writer.store_events([node_record(costs, settings, name, per_gpu_hour, gpus, since, until)])
    costs = ledger.snapshot().controls(NodeCost)
    say(*history_lines(costs, settings, name), *near_misses(ledger, "node", [name]))
    if per_gpu_hour and not since and sum(cost.node == name for cost in costs) == 1:
        click.echo("Time before now has no cost. To count it, run this again with --from and a date.")
