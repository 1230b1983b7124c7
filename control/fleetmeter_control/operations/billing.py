"""The currency and the zone that the books are kept in."""

from typing import Annotated

import msgspec

from fleetmeter_control.operation import FINANCE, operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.finance import Billing, Idle, LocalCalls, NodeCost
from fleetmeter_core.events.prices import Price
from fleetmeter_core.times import time_zone
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Reader

_WITH_AMOUNTS = (Price, NodeCost, Budget, Adjustment)


class BillingSet(msgspec.Struct):
    billing: Billing
    changed: bool
    currency_before: str
    holds_amounts: Annotated[bool, doc("Whether the books have any call, price, cost, budget or adjustment")]
    stale_settings: Annotated[list[str], doc("Those under [billing] that now disagree, and so stop every change")]


@operation("GET /v1/billing", roles=("tenant", "tenant-admin", *FINANCE))
def get_billing(reader: Reader) -> Billing:
    """The books' currency, zone and issuer."""
    return Billing(**reader.snapshot.billing.decision, id="billing")


@operation("PATCH /v1/billing", roles=FINANCE, any_billing=True)
def set_billing(
    writer: LedgerWriter,
    *,
    currency: Annotated[Name, doc("Such as EUR")] | None = None,
    timezone: Annotated[Name, doc("Where days and months begin, such as Europe/Berlin")] | None = None,
    issuer: Name | None = None,
    local_calls: Annotated[LocalCalls, doc("What a local call is due at")] | None = None,
    idle: Annotated[Idle, doc("With `share`, each node's users owe its idle cost")] | None = None,
) -> BillingSet:
    """Change the currency, the zone, the issuer or the rules of what is due.

    What is left out stays as it is. No amount is converted, and months that are closed keep theirs.
    """
    try:
        time_zone(timezone or "UTC")
    except ValueError as error:
        raise BadParameter("timezone", f"{error}.") from None
    before = writer.snapshot.billing
    given = {"currency": currency, "timezone": timezone, "issuer": issuer, "local_calls": local_calls, "idle": idle}
    billing = checked(Billing, **before.decision | {name: value for name, value in given.items() if value is not None})
    changed = writer.store_if_different(billing)
    stale = [name for name, value in writer.settings.billing.stated.items() if value != getattr(billing, name)]
    snapshot = writer.snapshot
    holds_amounts = bool(snapshot.files("call")) or any(snapshot.controls(kind) for kind in _WITH_AMOUNTS)
    return BillingSet(snapshot.billing, changed, before.currency, holds_amounts, stale)
