"""Setting and lifting budgets."""

from decimal import Decimal
from typing import NamedTuple

from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.budgets import name_of
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import Budget, Period
from fleetmeter_core.policy import SpendLimit, policy_of
from fleetmeter_warehouse.reports.budgets import booked_budget_rows


class BudgetSet(NamedTuple):
    budget: Budget
    changed: bool
    # In the present period, by the ledger.
    spent: Decimal


def set_budget(writer: LedgerWriter, tenant: str, job: str | None, per: Period, limit: Decimal) -> BudgetSet:
    budget = checked(Budget, tenant=tenant, job=job, per=per, limit=limit)
    changed = writer.store_if_different(budget)
    rows = booked_budget_rows(writer.snapshot, [SpendLimit(tenant, job, per, limit)])
    return BudgetSet(budget, changed, rows["spent"][0].as_py())


def remove_budget(writer: LedgerWriter, tenant: str, job: str | None, per: Period) -> Budget:
    lifted = checked(Budget, tenant=tenant, job=job, per=per, limit=None)
    standing = policy_of(writer.snapshot).budgets_by_tenant.get(tenant, [])
    periods = [budget.per for budget in standing if budget.job == job]
    if per not in periods:
        advice = f"Give --per {' or '.join(periods)}." if periods else "See `fleetmeter budget list`."
        raise FleetmeterError(f"There is no {name_of(lifted)}. {advice}")
    writer.store_changes([lifted])
    return lifted
