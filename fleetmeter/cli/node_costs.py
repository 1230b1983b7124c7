"""A node's cost as people type and read it."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import zip_longest

import msgspec

from fleetmeter.cli.price_text import amount, time_text
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.finance import NodeCost, node_history
from fleetmeter_core.settings import Settings
from fleetmeter_core.text import counted
from fleetmeter_warehouse.reports.ranges import parse_time


def node_record(
    costs: Sequence[NodeCost],
    settings: Settings,
    node: str,
    per_gpu_hour: str | None,
    gpus: int | None,
    since: str | None,
    until: str | None,
) -> NodeCost:
    """The rate and the GPUs stay as they were unless they are given. `until` alone ends the record that then holds."""
    now, zone = datetime.now(UTC), settings.billing.zone
    end = None if until is None else parse_time("--until", until, zone, now)
    only_ends = end is not None and (per_gpu_hour, gpus, since) == (None, None, None)
    start = end if end and only_ends else parse_time("--from", "now" if since is None else since, zone, now)
    history = node_history(costs, node)
    before = next((cost for cost in reversed(history) if cost.valid_from <= start), history[0] if history else None)
    rate = amount(per_gpu_hour, "--per-gpu-hour") if per_gpu_hour is not None else before and before.per_gpu_hour
    if rate is None:
        raise FleetmeterError("Say what the node costs, such as --per-gpu-hour 4.40. To end its cost, use --until.")
    fields = {
        "node": node,
        "per_gpu_hour": rate,
        "gpus": gpus or (before.gpus if before else 1),
        "valid_from": before.valid_from if before and only_ends else start,
        "valid_until": end,
    }
    try:
        return msgspec.convert(fields, NodeCost)
    except msgspec.ValidationError as error:
        raise FleetmeterError(f"This cannot be recorded: {error}.") from None


def history_lines(costs: Sequence[NodeCost], settings: Settings, node: str) -> Iterator[str]:
    history, currency = node_history(costs, node), settings.billing.currency
    yield f"{node}:" if history else f"{node} has no cost. Set one with --per-gpu-hour."
    for cost, following in zip_longest(history, history[1:]):
        hourly = f"{counted(cost.gpus, 'GPU')} at {cost.per_gpu_hour:f} = {cost.per_hour:f} {currency} an hour"
        yield f"  from {time_text(cost.valid_from, settings)}: {hourly}"
        if cost.valid_until and (following is None or cost.valid_until < following.valid_from):
            yield f"  from {time_text(cost.valid_until, settings)}: no cost"
