"""What a node costs, which servers have its GPUs, and how fast it is."""

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.capacity import Profile
from fleetmeter_core.events.finance import GPU_PLACES, NodeCost, ServerGpus
from fleetmeter_core.history import began_when_made, node_cost_at, record_at, timelines

# None keeps the end that the record before has.
End = datetime | Literal["never"] | None


def set_node_cost(
    writer: LedgerWriter,
    node: str,
    *,
    per_gpu_hour: Decimal | None = None,
    per_month: Decimal | None = None,
    gpus: float | None = None,
    since: datetime | None = None,
    until: End = None,
) -> bool:
    """What is not given stays as it was. `until` alone ends the record that holds then.

    Returns whether anything changed.
    """
    given: dict[str, Any] = {} if gpus is None else {"gpus": gpus}
    if (per_gpu_hour, per_month) != (None, None):
        given |= {"per_gpu_hour": per_gpu_hour, "per_month": per_month}
    elif not any(cost.node == node for cost in writer.snapshot.controls(NodeCost)):
        raise FleetmeterError("Say what the node costs, such as --per-gpu-hour 4.40. To end its cost, use --until.")
    return _store_new(writer, _new_records(writer, NodeCost, {"node": node}, given, since, until))


def set_server_gpus(
    writer: LedgerWriter,
    node: str,
    *,
    model: str | None = None,
    upstream: str | None = None,
    head: str | None = None,
    gpus: float | None = None,
    since: datetime | None = None,
    until: End = None,
) -> bool:
    """As `set_node_cost`, for the GPUs that one server has to itself."""
    subject, stored = {"node": node, "model": model, "upstream": upstream, "head": head}, writer.snapshot.controls
    if gpus is None and not any(server.subject == tuple(subject.values()) for server in stored(ServerGpus)):
        raise FleetmeterError("Say how many GPUs the server has, such as --gpus 2.")
    records = _new_records(writer, ServerGpus, subject, {} if gpus is None else {"gpus": gpus}, since, until)
    for record in records if gpus else ():
        _check_room(writer, record)
    return _store_new(writer, records)


def store_profile(writer: LedgerWriter, profile: Profile) -> None:
    writer.store_changes([profile])


def _new_records[Record: (NodeCost, ServerGpus)](
    writer: LedgerWriter,
    kind: type[Record],
    subject: Mapping[str, Any],
    given: Mapping[str, Any],
    since: datetime | None,
    until: End,
) -> list[Record]:
    key, now = tuple(subject.values()), datetime.now(UTC)
    stored = [record for record in writer.snapshot.controls(kind) if record.subject == key]
    timeline = timelines(stored).get(key, [])
    only_ends = until is not None and not given and since is None
    start = until if only_ends and isinstance(until, datetime) else since or now
    before = next((record for record in reversed(timeline) if record.valid_from <= start), next(iter(timeline), None))
    starts = [before.valid_from if before and only_ends else start]
    if since is None and not only_ends:
        # A record that lies ahead only because a clock was fast must not undo a change that is made after it.
        starts += sorted({it.valid_from for it in stored if it.valid_from > now and began_when_made(it)})
    if until is None and (holding := record_at(timeline, start)):
        until = holding.valid_until
    end = until if isinstance(until, datetime) else None
    fields = {**(before.decision if before else {}), **subject, **given}
    records = [
        checked(kind, **fields | {"valid_from": at, "valid_until": end if at == starts[0] or not end else max(end, at)})
        for at in starts
    ]
    standing = [record.decision for record in timeline]
    return [record for record in records if record.decision not in standing]


def _store_new[Record: (NodeCost, ServerGpus)](writer: LedgerWriter, records: list[Record]) -> bool:
    if records:
        writer.store_changes(records)
    return bool(records)


def _check_room(writer: LedgerWriter, record: ServerGpus) -> None:
    at, snapshot = record.valid_from, writer.snapshot
    others = timelines(it for it in snapshot.controls(ServerGpus) if it.node == record.node)
    others.pop(record.subject, None)
    taken = sum(holding.gpus for timeline in others.values() if (holding := record_at(timeline, at)))
    cost = node_cost_at(snapshot.controls(NodeCost), record.node, at)
    if cost and round(taken + record.gpus, GPU_PLACES) > cost.gpus:
        raise FleetmeterError(
            f"{record.node} has {cost.gpus:g} GPUs, of which other servers have {taken:g}, so {record.gpus:g} do not "
            "fit. Give another server fewer first, or the node more."
        )
