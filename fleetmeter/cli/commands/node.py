from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from fleetmeter.cli.changes import UNCHANGED, open_writer, reason_option
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings
    from fleetmeter_warehouse.ledger import Snapshot


@click.command("node")
@click.argument("name")
@click.option("--per-gpu-hour", metavar="AMOUNT", help="What one GPU costs for an hour, busy or not.")
@click.option(
    "--gpus", type=click.IntRange(1, 100_000), metavar="N", help="How many it has.  [default: as before, or 1]"
)
@click.option("--from", "since", metavar="WHEN", help="A date or a time in the billing zone.  [default: now]")
@click.option("--until", metavar="WHEN", help="When the node stops costing anything.")
@reason_option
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
    from fleetmeter.cli.price_text import amount, optional_time
    from fleetmeter.ledgers import open_ledger
    from fleetmeter_control.operations.nodes import set_node_cost
    from fleetmeter_core.events.finance import NodeCost
    from fleetmeter_warehouse.reports.near_misses import near_misses

    changed = True
    if (per_gpu_hour, gpus, since, until) == (None,) * 4:
        ledger = open_ledger(settings)
    else:
        rate = None if per_gpu_hour is None else amount(per_gpu_hour, "--per-gpu-hour")
        if per_gpu_hour is not None and rate is None:
            raise click.ClickException("--per-gpu-hour needs an amount. To end the node's cost, use --until.")
        with open_writer(settings) as writer:
            ledger, billing = writer.ledger, writer.snapshot.billing
            start, end = optional_time("--from", since, billing), optional_time("--until", until, billing)
            changed = set_node_cost(writer, name, per_gpu_hour=rate, gpus=gpus, since=start, until=end)
    snapshot = ledger.snapshot()
    say(*_history_lines(snapshot, name), *[UNCHANGED] * (not changed), *near_misses(ledger, "node", [name]))
    if per_gpu_hour and not since and sum(cost.node == name for cost in snapshot.controls(NodeCost)) == 1:
        click.echo("Time before now has no cost. To count it, run this again with --from and a date.")


def _history_lines(snapshot: "Snapshot", node: str) -> Iterator[str]:
    from fleetmeter.cli.price_text import time_text
    from fleetmeter_core.events.finance import NodeCost
    from fleetmeter_core.history import node_timeline, periods
    from fleetmeter_core.text import counted

    timeline, billing = node_timeline(snapshot.controls(NodeCost), node), snapshot.billing
    yield f"{node}:" if timeline else f"{node} has no cost. Set one with --per-gpu-hour."
    for place, (cost, until) in enumerate(periods(timeline), start=1):
        hourly = f"{counted(cost.gpus, 'GPU')} at {cost.per_gpu_hour:f} = {cost.per_hour:f} {billing.currency} an hour"
        yield f"  from {time_text(cost.valid_from, billing)}: {hourly}"
        if until and (place == len(timeline) or until < timeline[place].valid_from):
            yield f"  from {time_text(until, billing)}: no cost"
