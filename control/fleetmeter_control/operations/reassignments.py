"""Moving calls to another tenant, and moving them back."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from fleetmeter_control.operation import FINANCE, When, operation, time_of
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.errors import NotFound
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.chargeback import CostCenter, Markup
from fleetmeter_core.events.control import REASON_LENGTH_MAX, UNORDERED, ControlEvent
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.reassignments import Reassignment, ReassignmentUndone
from fleetmeter_core.history import latest
from fleetmeter_core.reassignments import SELECTORS, standing
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import quoted
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Selection

# What a tenant takes along to a new name.
_TERMS: dict[type[Any], str] = {Price: "prices", Budget: "budgets", Markup: "markup", CostCenter: "cost centre"}


@dataclass
class Reassigned:
    reassignment: Reassignment
    changed: bool = False
    moved_calls: int = 0
    # Where the two tenants have different prices.
    cost_change: Decimal = Decimal(0)
    notes: list[str] = field(default_factory=list)


@operation("GET /v1/reassignments", roles=(*FINANCE, "read-only"))
def list_reassignments(reader: Reader) -> list[Reassignment]:
    """The reassignments that stand, in the order in which they apply."""
    return _standing(reader.snapshot)


@operation("POST /v1/reassignments", roles=FINANCE, creates_ledger=False)
def reassign(
    writer: LedgerWriter,
    *,
    tenant: Annotated[Name, doc("Who has the calls")],
    to: Annotated[Name, doc("Who is to have them")],
    reason: Annotated[str, Meta(min_length=1, max_length=REASON_LENGTH_MAX)],
    job: Name | None = None,
    user: Name | None = None,
    key_id: Name | None = None,
    since: When | None = None,
    until: When | None = None,
) -> Reassigned:
    """Move a tenant's calls to another: the stored ones, and any that match and come later.

    If all of them go to a name that has no calls, that is a rename, and the tenant's own terms go along.
    """
    snapshot = writer.snapshot
    span = {"since": time_of("since", since, snapshot.billing), "until": time_of("until", until, snapshot.billing)}
    move = checked(Reassignment, tenant=tenant, to=to, job=job, user=user, key_id=key_id, **span)
    for earlier in reversed(_standing(snapshot)):
        if earlier.decision == move.decision:
            return Reassigned(earlier)
        if earlier.to == tenant:
            break
    is_whole = move.until is None and not any(getattr(move, name) for name in SELECTORS)
    carried = list(_carried(snapshot, move)) if is_whole and not _has_calls(writer, to) else []
    notes = list(near_misses(writer.ledger, "tenant", [to]))
    result = writer.store_changes([*carried, move])
    if carried:
        notes.append(
            f"{to} has taken over the {', '.join(dict.fromkeys(_TERMS[type(e)] for e in carried))} of {tenant}."
        )
    elif is_whole and any(event.tenant == tenant for kind in _TERMS for event in snapshot.controls(kind)):
        notes.append(f"These calls now go by the prices, budgets and markup of {to}, and not by those of {tenant}.")
    if not result.moved_calls:
        notes += near_misses(writer.ledger, "tenant", [tenant])
    [stored] = (event for event in result.controls if isinstance(event, Reassignment))
    return Reassigned(stored, True, result.moved_calls, result.cost_change, notes)


@operation("DELETE /v1/reassignments/{id}", roles=FINANCE, creates_ledger=False)
def undo_reassignment(writer: LedgerWriter, *, id: Name) -> Reassigned:
    """Give the calls back, as if the reassignment had never been made."""
    move = next((move for move in writer.snapshot.controls(Reassignment) if move.id == id), None)
    if move is None:
        raise NotFound(f"There is no reassignment {quoted(id)}. `fleetmeter reassign` lists them.")
    if move not in _standing(writer.snapshot):
        return Reassigned(move)
    result = writer.store_changes([ReassignmentUndone(reassignment_id=id)])
    return Reassigned(move, True, result.moved_calls, result.cost_change)


def _standing(snapshot: Snapshot) -> list[Reassignment]:
    return standing(snapshot.controls(Reassignment), snapshot.controls(ReassignmentUndone))


def _has_calls(writer: LedgerWriter, tenant: str) -> bool:
    with Reader(Database(writer.ledger)) as reader:
        return tenant in totals(reader, Selection(), ["tenant"], None, ["calls"])["tenant"].to_pylist()


def _carried(snapshot: Snapshot, move: Reassignment) -> Iterator[ControlEvent]:
    """Copies under the new name, of each kind of record of which that name has none."""
    for kind in _TERMS:
        events = snapshot.controls(kind)
        if any(event.tenant == move.to for event in events):
            continue
        own = [event for event in events if event.tenant == move.tenant]
        for event in latest(own).values() if kind is Budget else own:
            yield replace(event, tenant=move.to, id=uuid.uuid4().hex, set_at=UNORDERED, made_at=None)
