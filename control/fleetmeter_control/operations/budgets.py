"""Setting and lifting budgets."""

from decimal import Decimal
from typing import Annotated

import msgspec

from fleetmeter_control.operation import FINANCE, Amount, operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_control.policy import policy_in
from fleetmeter_core.budgets import account_of, name_of
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import NotFound
from fleetmeter_core.events.admission import Budget, Key, Period
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.history import latest
from fleetmeter_core.key_lines import lines_of
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.reassignments import tenant_after
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.budgets import booked_budget_rows
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.ranges import BadParameter

Tenant = Annotated[Name, doc("It may be left out with `key_id`")]
Job = Annotated[Name, doc("One of the tenant's jobs. Give at most one of job, user and key_id")]


class BudgetChange(msgspec.Struct):
    budget: Budget
    changed: bool


class BudgetSet(BudgetChange):
    spent: Annotated[Decimal, doc("In the present period, by the ledger")]
    notes: list[str]


@operation("PUT /v1/budgets", roles=FINANCE)
def set_budget(
    writer: LedgerWriter,
    *,
    tenant: Tenant | None = None,
    job: Job | None = None,
    user: Name | None = None,
    key_id: Name | None = None,
    per: Period = "total",
    limit: Amount,
) -> BudgetSet:
    """Set a budget, or change its limit.

    What was already spent in the period counts.
    """
    tenant = _payer(writer.snapshot, tenant, key_id)
    budget = _budget(writer.snapshot, key_id, tenant=tenant, job=job, user=user, per=per, limit=limit)
    changed = writer.store_if_different(budget)
    rows = booked_budget_rows(writer.snapshot, [SpendLimit(tenant, job, per, limit, user, budget.key_id)])
    stored = latest(writer.snapshot.controls(Budget))[budget.subject]
    return BudgetSet(stored, changed, rows["spent"][0].as_py(), list(near_misses(writer.ledger, "tenant", [tenant])))


@operation("DELETE /v1/budgets", roles=FINANCE, creates_ledger=False)
def remove_budget(
    writer: LedgerWriter,
    *,
    tenant: Tenant | None = None,
    job: Job | None = None,
    user: Name | None = None,
    key_id: Name | None = None,
    per: Period = "total",
) -> BudgetChange:
    """Lift a budget."""
    # A tenant that is named stands, since the key's calls may have been moved to another after the budget was set.
    tenant = tenant or _payer(writer.snapshot, None, key_id)
    lifted = _budget(writer.snapshot, key_id, tenant=tenant, job=job, user=user, per=per, limit=None)
    standing = latest(writer.snapshot.controls(Budget))
    if lifted.subject not in standing:
        in_force = (budget for budget in standing.values() if budget.limit is not None)
        periods = [budget.per for budget in in_force if account_of(budget) == account_of(lifted)]
        advice = f"Give --per {' or '.join(periods)}." if periods else "See `fleetmeter budget list`."
        raise NotFound(f"There is no {name_of(lifted)}. {advice}")
    changed = writer.store_if_different(lifted)
    return BudgetChange(latest(writer.snapshot.controls(Budget))[lifted.subject], changed)


def _budget(snapshot: Snapshot, key_id: str | None, **fields: object) -> Budget:
    """A key and those that replace it share a budget, under the id that their line goes by."""
    return checked(Budget, key_id=key_id and lines_of(policy_in(snapshot).key_lines, key_id)[-1], **fields)


def _payer(snapshot: Snapshot, tenant: str | None, key_id: str | None) -> str:
    """A budget on a key that makes no calls for the tenant would hold nobody back, and nothing would say so."""
    if key_id is None:
        if tenant is None:
            raise BadParameter("tenant", "it is required, unless a key is named.")
        return tenant
    if key := next((key for key in snapshot.controls(Key) if key.id == key_id and key.tenant), None):
        now, labels = fleet_clock.now(), {"job": None, "user": key.user, "key_id": key_id}
        payer = tenant_after(policy_in(snapshot).reassignments, key.tenant or "", now, **labels)
        if tenant in (None, key.tenant, payer):
            return payer
    raise BadParameter("key_id", f"it is not the id of a key of {tenant or 'a tenant'}.")
