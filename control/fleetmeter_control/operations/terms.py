"""A tenant's markup and cost centre. Both are dated, and a record with the same date replaces an earlier one."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import msgspec

from fleetmeter_control.operation import FINANCE, When, operation, time_of
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.events.chargeback import CostCenter, Markup
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.finance import ClosedMonth
from fleetmeter_core.history import timelines
from fleetmeter_core.times import EPOCH
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.reader import Reader


class TenantTerms(msgspec.Struct):
    """Each list is by date. A record holds until the next."""

    markups: list[Markup]
    cost_centers: list[CostCenter]


class TermsSet(msgspec.Struct):
    terms: TenantTerms
    changed: bool
    corrects: Annotated[list[str], doc("The closed months that the change reaches into")]


@operation("GET /v1/terms/{tenant:path}", roles=(*FINANCE, "read-only"))
def get_terms(reader: Reader, *, tenant: Name) -> TenantTerms:
    """A tenant's markups and cost centres."""
    return _terms(reader.snapshot, tenant)


@operation("PUT /v1/markups/{tenant:path}", roles=FINANCE)
def set_markup(
    writer: LedgerWriter,
    *,
    tenant: Name,
    percent: Annotated[Decimal, doc("Negative for a discount, and 0 for none")],
    from_: When | None = None,
) -> TermsSet:
    """Set a tenant's markup or discount.

    It applies to what is due for the calls that end from then on, which is now unless `from` says otherwise.
    """
    since = time_of("from", from_, writer.snapshot.billing)
    markup = checked(Markup, tenant=tenant, percent=percent, valid_from=since or _now())
    return _store(writer, markup, dated=bool(since))


@operation("PUT /v1/cost-centers/{tenant:path}", roles=FINANCE)
def set_cost_center(
    writer: LedgerWriter,
    *,
    tenant: Name,
    cost_center: Annotated[Name | None, doc("Null for none")],
    from_: When | None = None,
) -> TermsSet:
    """Put a tenant in a cost centre.

    Without `from`, its first one holds for all that comes after the last closed month, and a later one from now.
    """
    snapshot = writer.snapshot
    since = time_of("from", from_, snapshot.billing)
    open_since = max((closing.until for closing in snapshot.controls(ClosedMonth)), default=EPOCH)
    usual = _now() if _terms(snapshot, tenant).cost_centers else open_since
    record = checked(CostCenter, tenant=tenant, cost_center=cost_center, valid_from=since or usual)
    return _store(writer, record, dated=bool(since))


def _store(writer: LedgerWriter, record: Markup | CostCenter, *, dated: bool) -> TermsSet:
    history = timelines(writer.snapshot.controls(type(record))).get(record.subject, [])
    standing = next((it for it in reversed(history) if it.valid_from <= record.valid_from), None)
    # Without a date, asking for what already holds is no change.
    is_repeat = standing and not dated and standing.decision | {"valid_from": record.valid_from} == record.decision
    changed = not is_repeat and writer.store_if_different(record)
    until = next((it.valid_from for it in history if it.valid_from > record.valid_from), None)
    closings = (it for it in writer.snapshot.controls(ClosedMonth) if changed and record.valid_from < it.until)
    corrects = sorted(closing.month for closing in closings if not until or closing.since < until)
    return TermsSet(_terms(writer.snapshot, record.tenant), changed, corrects)


def _terms(snapshot: Snapshot, tenant: str) -> TenantTerms:
    markups, cost_centers = timelines(snapshot.controls(Markup)), timelines(snapshot.controls(CostCenter))
    return TenantTerms(markups.get((tenant,), []), cost_centers.get((tenant,), []))


def _now() -> datetime:
    """To the second, so that a person can type it again to correct the record."""
    return datetime.now(UTC).replace(microsecond=0)
