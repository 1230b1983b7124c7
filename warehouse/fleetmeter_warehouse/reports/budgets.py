"""Each budget in its present period."""

from collections.abc import Callable, Iterable
from datetime import date
from zoneinfo import ZoneInfo

import pyarrow as pa

from fleetmeter_core.budgets import PARTS, account_of, period_of, resets_at
from fleetmeter_core.clock import fleet_clock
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
        *((name, pa.string()) for name in ("user", "key_id")),
    ]
)


def budget_rows(
    budgets: Iterable[SpendLimit], zone: ZoneInfo, spent_and_held: Callable[[SpendLimit, date], tuple[int, int]]
) -> pa.Table:
    today = fleet_clock.now().astimezone(zone).date()
    rows = []
    for budget in sorted(
        budgets, key=lambda budget: (budget.tenant, *(getattr(budget, part) or "" for part in PARTS), budget.per)
    ):
        spent, held = spent_and_held(budget, today)
        amounts = map(from_picos, (budget.limit_picos, spent, held, max(budget.limit_picos - spent, 0)))
        reset = resets_at(budget, today, zone)
        values = (budget.tenant, budget.job, budget.per, *amounts, reset, budget.user, budget.key_id)
        rows.append(dict(zip(_SCHEMA.names, values, strict=True)))
    return pa.Table.from_pylist(rows, _SCHEMA)


def booked_budget_rows(snapshot: Snapshot, budgets: list[SpendLimit]) -> pa.Table:
    """By the ledger alone. Only a running coordinator knows what calls in flight hold."""
    booked = Spend().totals(snapshot, set(map(account_of, budgets)))
    rows = budget_rows(
        budgets, snapshot.billing.zone, lambda budget, today: (booked.get(period_of(budget, today), 0), 0)
    )
    return rows.drop_columns("held")
