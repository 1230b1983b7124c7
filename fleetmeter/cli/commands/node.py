from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.output import say
lazy from fleetmeter.cli.price_text import amount, time_text
lazy from fleetmeter_control.operations.nodes import NodeRecords, get_node, set_node_cost, set_server_gpus
lazy from fleetmeter_core.events.finance import Billing, NodeCost
lazy from fleetmeter_core.history import periods, timelines

_COSTS = ("per_gpu_hour", "per_month", "purchase_price")


@click.command("node")
@click.argument("name")
@click.option("--per-gpu-hour", metavar="AMOUNT", help="What one GPU costs for an hour, busy or not.")
@click.option("--per-month", metavar="AMOUNT", help="Or what the whole node costs for a calendar month.")
@click.option("--purchase-price", metavar="AMOUNT", help="Or what it was bought for, spread evenly over --lifetime.")
@click.option("--lifetime", metavar="TIME", help="Such as 3y or 36m. After that the node costs nothing.")
@click.option(
    "--gpus",
    type=click.FloatRange(0, 100_000, min_open=True),
    metavar="N",
    help="How many it has, or the server has. It may be a fraction.  [default: as before, or 1]",
)
@click.option("--model", help="Record the GPUs that the server of this model has to itself.")
@click.option("--upstream", metavar="NAME", help="The same, for the server that the proxy knows by this name.")
@click.option("--head", metavar="NODE", help="For a server that spans nodes: the node that its calls are recorded on.")
@click.option("--from", "from_", metavar="WHEN", help="A date or a time in the billing zone.  [default: now]")
@click.option("--until", metavar="WHEN", help="When the record ends, or `never`.  [default: as before, or never]")
@reason_option
@with_books
def command(books: Books, name: str, **options: Any) -> None:
    """Record what a node's hardware costs and which servers have its GPUs, and show its history.

    A record holds until the next one. Another with the same --from corrects it.

    \b
    fleetmeter node gpu-1 --per-gpu-hour 4.40 --gpus 8 --from 2026-12-01
    fleetmeter node gpu-2 --purchase-price 240000 --lifetime 3y --gpus 8 --from 2026-12-01
    fleetmeter node gpu-1 --model llama-70b --gpus 6 --from 2026-12-01
    fleetmeter node gpu-1 --until 2027-03-01
    """

    given = {option: value for option, value in options.items() if value is not None}
    records = _record(books, name, given) if given else books.perform(get_node, node=name)
    unchanged = [UNCHANGED] if given and not records.changed else []
    say(*_history_lines(records, name, books.billing), *unchanged, *records.notes)


def _record(books: Books, node: str, given: dict[str, Any]) -> NodeRecords:
    costs = [name for name in _COSTS if name in given]
    is_server = bool(given.keys() & {"model", "upstream", "head"})
    if len(costs) + is_server > 1 or (is_server and "lifetime" in given):
        raise click.UsageError(
            "Give one of --per-gpu-hour, --per-month, --purchase-price and a server. A server has its node's rate."
        )
    for name in costs:
        option = f"--{name.replace('_', '-')}"
        if (value := amount(given[name], option)) is None:
            raise click.ClickException(f"{option} needs an amount. To end the node's cost, use --until.")
        given[name] = value
    if is_server:
        return books.perform(set_server_gpus, node=node, **given)
    return books.perform(set_node_cost, node=node, **given)


def _history_lines(records: NodeRecords, node: str, billing: Billing) -> Iterator[str]:
    costs = records.costs
    yield f"{node}:" if costs else f"{node} has no cost. Set one with --per-gpu-hour."
    yield from _dated_lines(costs, billing, lambda cost: _cost_text(cost, billing.currency), "no cost")
    for timeline in timelines(records.servers).values():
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
