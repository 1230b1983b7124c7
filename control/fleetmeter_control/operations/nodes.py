"""What a node costs, and how fast it is."""

from datetime import UTC, datetime
from decimal import Decimal

from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.capacity import Profile
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import began_when_made, node_timeline


def set_node_cost(
    writer: LedgerWriter,
    node: str,
    *,
    per_gpu_hour: Decimal | None = None,
    gpus: int | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> bool:
    """The rate and the GPUs stay as they were unless they are given. `until` alone ends the record that holds then.

    Returns whether anything changed.
    """
    costs, now = [cost for cost in writer.snapshot.controls(NodeCost) if cost.node == node], datetime.now(UTC)
    timeline = node_timeline(costs, node)
    only_ends = until is not None and (per_gpu_hour, gpus, since) == (None, None, None)
    start = until if until and only_ends else since or now
    before = next((cost for cost in reversed(timeline) if cost.valid_from <= start), next(iter(timeline), None))
    if per_gpu_hour is None and before is None:
        raise FleetmeterError("Say what the node costs, such as --per-gpu-hour 4.40. To end its cost, use --until.")
    starts = [before.valid_from if before and only_ends else start]
    if since is None and not only_ends:
        # A record that lies ahead only because a clock was fast must not undo a change that is made after it.
        starts += sorted({cost.valid_from for cost in costs if cost.valid_from > now and began_when_made(cost)})
    fields = {
        "node": node,
        "per_gpu_hour": before.per_gpu_hour if before and per_gpu_hour is None else per_gpu_hour,
        "gpus": gpus or (before.gpus if before else 1),
    }
    records = [
        checked(
            NodeCost, **fields, valid_from=at, valid_until=until if at == starts[0] or not until else max(until, at)
        )
        for at in starts
    ]
    standing = [cost.decision for cost in timeline]
    if records := [record for record in records if record.decision not in standing]:
        writer.store_changes(records)
    return bool(records)


def store_profile(writer: LedgerWriter, profile: Profile) -> None:
    writer.store_changes([profile])
