"""What a node costs, and which servers have its GPUs."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fleetmeter_control.operation import FINANCE, Amount, When, operation, time_of
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.errors import Conflict
from fleetmeter_core.events.control import check_amount
from fleetmeter_core.events.fields import GPUS_MAX, Name, doc
from fleetmeter_core.events.finance import GPU_PLACES, Billing, NodeCost, ServerGpus
from fleetmeter_core.history import began_when_made, node_cost_at, node_timeline, record_at, timelines
from fleetmeter_core.node_costs import depreciation, lifetime_months
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Reader

# None keeps the end that the record before has.
End = datetime | Literal["never"] | None
_Gpus = Annotated[float, Meta(gt=0, le=GPUS_MAX, description="It may be a fraction")]
_Until = Annotated[When, doc("When the record ends, or `never`. If left out, as before")]


class NodeRecords(msgspec.Struct):
    """A node's history. A record holds until its own end or the next one."""

    costs: list[NodeCost]
    servers: list[ServerGpus]
    changed: bool
    notes: list[str]


@operation("GET /v1/node-costs/{node:path}", roles=FINANCE)
def get_node(reader: Reader, *, node: Name) -> NodeRecords:
    """What a node has cost, and which servers have had its GPUs."""
    return _records(reader.database.ledger, node, node, changed=False)


@operation("PUT /v1/node-costs/{node:path}", roles=FINANCE)
def set_node_cost(
    writer: LedgerWriter,
    *,
    node: Name,
    per_gpu_hour: Amount | None = None,
    per_month: Amount | None = None,
    purchase_price: Amount | None = None,
    lifetime: Annotated[Name, doc("Over which the purchase price is spread, such as 3y or 36m")] | None = None,
    gpus: _Gpus | None = None,
    from_: When | None = None,
    until: _Until | None = None,
) -> NodeRecords:
    """Record what a node's hardware costs.

    What is left out stays as it was. `until` alone ends the record that holds then.
    """
    billing, given = writer.snapshot.billing, _gpus_given(gpus)
    since, end = _dates(billing, from_, until)
    costs = [cost for cost in (per_gpu_hour, per_month, purchase_price) if cost is not None]
    if len(costs) > 1:
        raise BadParameter("per_gpu_hour", "give only one of it, per_month and purchase_price.")
    if (purchase_price is None) != (lifetime is None):
        raise BadParameter("lifetime", "it goes with purchase_price. Give both, or neither.")
    if purchase_price is not None and lifetime is not None:
        try:
            check_amount("purchase_price", purchase_price)
            spread = partial(depreciation, purchase_price, lifetime_months(lifetime), zone=billing.zone)
            since = since or _bought_at(writer, node, spread)
            per_month, written_off = spread(since)
        except ValueError as error:
            field, _, problem = str(error).partition(" ")
            raise BadParameter(field, f"it {problem}.") from None
        end = min(end, written_off) if isinstance(end, datetime) else written_off
    is_first = not any(cost.node == node for cost in writer.snapshot.controls(NodeCost))
    if costs:
        given |= {"per_gpu_hour": per_gpu_hour, "per_month": per_month}
    elif is_first:
        raise Conflict("Say what the node costs, such as --per-gpu-hour 4.40. To end its cost, use --until.")
    changed = _store_new(writer, _new_records(writer, NodeCost, {"node": node}, given, since, end))
    records = _records(writer.ledger, node, node, changed)
    if is_first and from_ is None:
        records.notes.append("Time before now has no cost. To count it, run this again with --from and a date.")
    return records


@operation("PUT /v1/server-gpus/{node:path}", roles=FINANCE)
def set_server_gpus(
    writer: LedgerWriter,
    *,
    node: Name,
    model: Name | None = None,
    upstream: Name | None = None,
    head: Annotated[Name, doc("For a server that spans nodes: the node that its calls are recorded on")] | None = None,
    gpus: _Gpus | None = None,
    from_: When | None = None,
    until: _Until | None = None,
) -> NodeRecords:
    """Record how many of a node's GPUs the server of a model, or an upstream, has to itself."""
    subject, stored = {"node": node, "model": model, "upstream": upstream, "head": head}, writer.snapshot.controls
    if gpus is None and not any(server.subject == tuple(subject.values()) for server in stored(ServerGpus)):
        raise Conflict("Say how many GPUs the server has, such as --gpus 2.")
    dates = _dates(writer.snapshot.billing, from_, until)
    records = _new_records(writer, ServerGpus, subject, _gpus_given(gpus), *dates)
    for record in records if gpus else ():
        _check_room(writer, record)
    return _records(writer.ledger, node, head or node, _store_new(writer, records))


def _records(ledger: Ledger, node: str, calls_node: str, changed: bool) -> NodeRecords:
    stored = ledger.snapshot().controls
    servers = timelines(server for server in stored(ServerGpus) if server.node == node).values()
    notes = list(near_misses(ledger, "node", [calls_node]))
    return NodeRecords(node_timeline(stored(NodeCost), node), list(chain(*servers)), changed, notes)


def _bought_at(writer: LedgerWriter, node: str, spread: Callable[[datetime], tuple[Decimal, datetime]]) -> datetime:
    """Now, unless this very purchase is being written off already. A repeat would charge for it from the start."""
    now = datetime.now(UTC)
    cost = node_cost_at(writer.snapshot.controls(NodeCost), node, now)
    return cost.valid_from if cost and spread(cost.valid_from) == (cost.per_month, cost.valid_until) else now


def _gpus_given(gpus: float | None) -> dict[str, Any]:
    return {} if gpus is None else {"gpus": int(gpus) if gpus == int(gpus) else gpus}


def _dates(billing: Billing, since: str | None, until: str | None) -> tuple[datetime | None, End]:
    start, end = time_of("from", since, billing), None if until == "never" else time_of("until", until, billing)
    if start and end and end < start:
        raise BadParameter("until", "a record cannot end before it starts.")
    return start, "never" if until == "never" else end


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
    if since is None and (current := record_at(timeline, now)):
        # A change from now on says nothing new if the record that holds says the same.
        standing.append(current.decision | {"valid_from": now})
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
        raise Conflict(
            f"{record.node} has {cost.gpus:g} GPUs, of which other servers have {taken:g}, so {record.gpus:g} do not "
            "fit. Give another server fewer first, or the node more."
        )
