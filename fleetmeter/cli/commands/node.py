from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from fleetmeter.cli.changes import UNCHANGED, open_writer, reason_option
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.cli.price_text import amount, optional_time, time_text
lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter_control.operations.nodes import set_node_cost, set_server_gpus
lazy from fleetmeter_core.events.finance import Billing, NodeCost, ServerGpus
lazy from fleetmeter_core.history import node_timeline, periods, timelines
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.ledger import Snapshot
lazy from fleetmeter_warehouse.reports.near_misses import near_misses


@click.command("node")
@click.argument("name")
@click.option("--per-gpu-hour", metavar="AMOUNT", help="What one GPU costs for an hour, busy or not.")
@click.option("--per-month", metavar="AMOUNT", help="Or what the whole node costs for a calendar month.")
@click.option(
    "--gpus",
    type=click.FloatRange(0, 100_000, min_open=True),
    metavar="N",
    help="How many it has, or the server has. It may be a fraction.  [default: as before, or 1]",
)
@click.option("--model", help="Record the GPUs that the server of this model has to itself.")
@click.option("--upstream", metavar="NAME", help="The same, for the server that the proxy knows by this name.")
@click.option("--head", metavar="NODE", help="For a server that spans nodes: the node that its calls are recorded on.")
@click.option("--from", "since", metavar="WHEN", help="A date or a time in the billing zone.  [default: now]")
@click.option("--until", metavar="WHEN", help="When the record ends, or `never`.  [default: as before, or never]")
@reason_option
@with_settings
def command(settings: Settings, name: str, **options: Any) -> None:
    """Record what a node's hardware costs and which servers have its GPUs, and show its history.

    A record holds until the next one. Another with the same --from corrects it.

    \b
    fleetmeter node gpu-1 --per-gpu-hour 4.40 --gpus 8 --from 2026-12-01
    fleetmeter node gpu-1 --model llama-70b --gpus 6 --from 2026-12-01
    fleetmeter node gpu-1 --until 2027-03-01
    """

    given = {option: value for option, value in options.items() if value is not None}
    changed = _record(settings, name, given) if given else True
    ledger = open_ledger(settings)
    snapshot = ledger.snapshot()
    misses = near_misses(ledger, "node", [given.get("head", name)])
    say(*_history_lines(snapshot, name), *[UNCHANGED] * (not changed), *misses)
    is_first = sum(cost.node == name for cost in snapshot.controls(NodeCost)) == 1
    if is_first and "since" not in given and given.keys() & {"per_gpu_hour", "per_month"}:
        click.echo("Time before now has no cost. To count it, run this again with --from and a date.")


def _record(settings: Settings, node: str, given: dict[str, Any]) -> bool:

    fields, rates = dict(given), sorted(given.keys() & {"per_gpu_hour", "per_month"})
    is_server = bool(given.keys() & {"model", "upstream", "head"})
    if len(rates) + is_server > 1:
        raise click.UsageError("Give one of --per-gpu-hour, --per-month and a server. A server has its node's rate.")
    for rate in rates:
        option = f"--{rate.replace('_', '-')}"
        if (value := amount(given[rate], option)) is None:
            raise click.ClickException(f"{option} needs an amount. To end the node's cost, use --until.")
        fields[rate] = value
    if "gpus" in given and given["gpus"].is_integer():
        fields["gpus"] = int(given["gpus"])
    with open_writer(settings) as writer:
        billing, until = writer.snapshot.billing, given.get("until")
        fields["since"] = optional_time("--from", given.get("since"), billing)
        fields["until"] = until if until == "never" else optional_time("--until", until, billing)
        return set_server_gpus(writer, node, **fields) if is_server else set_node_cost(writer, node, **fields)


def _history_lines(snapshot: Snapshot, node: str) -> Iterator[str]:

    costs, billing = node_timeline(snapshot.controls(NodeCost), node), snapshot.billing
    yield f"{node}:" if costs else f"{node} has no cost. Set one with --per-gpu-hour."
    yield from _dated_lines(costs, billing, lambda cost: _cost_text(cost, billing.currency), "no cost")
    for timeline in timelines(server for server in snapshot.controls(ServerGpus) if server.node == node).values():
        server = timeline[0]
        named = f"model {server.model}" if server.model else f"upstream {server.upstream}"
        yield f"{named}{f' of {server.head}' if server.head else ''}:"
        yield from _dated_lines(timeline, billing, lambda record: _gpus_text(record.gpus), "no GPUs of its own")


def _dated_lines(timeline: Sequence[Any], billing: Billing, text: Callable[[Any], str], ended: str) -> Iterator[str]:

    for place, (record, until) in enumerate(periods(timeline), start=1):
        yield f"  from {time_text(record.valid_from, billing)}: {text(record)}"
        if until and (place == len(timeline) or until < timeline[place].valid_from):
            yield f"  from {time_text(until, billing)}: {ended}"


def _cost_text(cost: NodeCost, currency: str) -> str:
    if cost.per_gpu_hour is None:
        return f"{_gpus_text(cost.gpus)} for {cost.per_month:f} {currency} a month"
    return f"{_gpus_text(cost.gpus)} at {cost.per_gpu_hour:f} = {cost.per_hour:f} {currency} an hour"


def _gpus_text(gpus: float) -> str:
    return f"{gpus:,} GPU{'s' * (gpus != 1)}"
