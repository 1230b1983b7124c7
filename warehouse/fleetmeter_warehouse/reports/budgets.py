"""Each budget in its present period."""

from collections.abc import Callable, Iterable
from datetime import date, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa

from fleetmeter_core.budgets import Account, period_of, resets_at
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.price_book import from_picos
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.spend import Spend
from fleetmeter_warehouse.schema import MONEY, TIME

_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("tenant", "job", "per")),
        *((name, MONEY) for name in ("limit", "spent", "held", "remaining")),
        ("resets_at", TIME),
    ]
)


def budget_rows(
    budgets: Iterable[SpendLimit], zone: ZoneInfo, spent_and_held: Callable[[SpendLimit, date], tuple[int, int]]
) -> pa.Table:
    today = datetime.now(zone).date()
    rows = []
    for budget in sorted(budgets, key=lambda budget: (budget.tenant, budget.job or "", budget.per)):
        spent, held = spent_and_held(budget, today)
        amounts = map(from_picos, (budget.limit_picos, spent, held, max(budget.limit_picos - spent, 0)))
        values = (budget.tenant, budget.job, budget.per, *amounts, resets_at(budget, today, zone))
        rows.append(dict(zip(_SCHEMA.names, values, strict=True)))
    return pa.Table.from_pylist(rows, _SCHEMA)


def booked_budget_rows(snapshot: Snapshot, budgets: list[SpendLimit]) -> pa.Table:
    """By the ledger alone. Only a running coordinator knows what calls in flight hold."""
    booked = Spend().totals(snapshot, {Account(budget.tenant, budget.job) for budget in budgets})
    rows = budget_rows(
        budgets, snapshot.billing.zone, lambda budget, today: (booked.get(period_of(budget, today), 0), 0)
    )
    return rows.drop_columns("held")
