"""Credits, fees and shared overhead."""

from decimal import Decimal
from typing import Annotated

import msgspec

from fleetmeter_control.operation import FINANCE, Amount, operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.currencies import minor_places
from fleetmeter_core.errors import NotFound
from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.history import latest
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.ranges import BadParameter, quoted
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.adjustments import adjustments_of
from fleetmeter_warehouse.reports.statements.statement import closed_months, month_after, parse_month, period_of


class AdjustmentBooked(msgspec.Struct):
    adjustment: Adjustment
    changed: bool
    stated_in: Annotated[str, doc("The month whose statement has it: its own or, if that is closed, the next open one")]
    notes: list[str]


@operation("POST /v1/adjustments", roles=FINANCE, creates_ledger=False)
def adjust(
    writer: LedgerWriter,
    *,
    month: Annotated[str, doc("Such as 2026-12")],
    tenant: Name | None = None,
    shared: Annotated[bool, doc("In place of a tenant: all share it, by what they owe for their calls")] = False,
    amount: Amount,
    reason: Annotated[Name, doc("Why. It is on the tenant's statement")],
    entry: Annotated[Name, doc("A name for it. Giving the name again replaces it")] | None = None,
) -> AdjustmentBooked:
    """Book a fee, a credit or overhead.

    A credit is negative. For a closed month it is a correction in the next open one.
    """
    if shared == (tenant is not None):
        raise BadParameter("tenant", "give either a tenant or shared.")
    if amount.is_zero():
        raise BadParameter("amount", "it is 0. To take an adjustment back, undo it.")
    return book_adjustment(writer, month=month, tenant=tenant, amount=amount, entry=entry)


@operation("DELETE /v1/adjustments/{entry:path}", roles=FINANCE, creates_ledger=False)
def undo_adjustment(writer: LedgerWriter, *, entry: Name) -> AdjustmentBooked:
    """Take an adjustment back."""
    if not (standing := latest(writer.snapshot.controls(Adjustment)).get((entry,))):
        raise NotFound(f"No adjustment is named {quoted(entry)}. `fleetmeter adjust` lists them.")
    return book_adjustment(writer, month=standing.month, tenant=standing.tenant, amount=Decimal(0), entry=entry)


@operation("GET /v1/adjustments", roles=(*FINANCE, "read-only"))
def list_adjustments(reader: Reader, *, month: str | None = None, tenant: Name | None = None) -> list[Adjustment]:
    """The adjustments that stand, by month. A renamed tenant's have its new name."""
    snapshot = reader.snapshot
    months = {parse_month(month)} if month else {it.month for it in snapshot.controls(Adjustment)}
    standing = (it for each in months for it in adjustments_of(snapshot, each, period_of(snapshot, each)))
    chosen = (it for it in standing if it.amount and tenant in (None, it.tenant))
    return sorted(chosen, key=lambda adjustment: (adjustment.month, adjustment.order))


def book_adjustment(
    writer: LedgerWriter, *, month: str, tenant: str | None, amount: Decimal, entry: str | None = None
) -> AdjustmentBooked:
    """With no tenant it is shared. It replaces any adjustment with the same `entry`."""
    entry, currency = entry or writer.mint("adjustment")[:10], writer.snapshot.billing.currency
    adjustment = checked(Adjustment, entry=entry, month=parse_month(month), tenant=tenant, amount=amount)
    if amount != round(amount, places := minor_places(currency)):
        raise BadParameter("amount", f"an amount in {currency} has {places} decimal places, and {amount} has more.")
    changed = writer.store_if_different(adjustment)
    stored = latest(writer.snapshot.controls(Adjustment)).get((entry,), adjustment)
    notes = list(near_misses(writer.ledger, "tenant", [tenant])) if tenant else []
    return AdjustmentBooked(stored, changed, _first_open(writer.snapshot, month), notes)


def _first_open(snapshot: Snapshot, month: str) -> str:
    closed = closed_months(snapshot)
    while month in closed:
        month = month_after(month, 1)
    return month
