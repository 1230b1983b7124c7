"""The figures behind a statement: its nodes, the month before, and budgets. A closing freezes them with the lines."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import cache

import msgspec

from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.finance import BudgetUse, NodeRate, NodeUse, Workings
from fleetmeter_core.history import latest
from fleetmeter_core.price_book import to_picos
from fleetmeter_warehouse.catalog import views
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.breakdown import whole_lines
from fleetmeter_warehouse.reports.statements.cents import scaled
from fleetmeter_warehouse.reports.statements.node_days import span_parts
from fleetmeter_warehouse.reports.statements.rows import cents_of, shown_parts
from fleetmeter_warehouse.reports.statements.statement import Statement, month_after, period_of, statement, terms_of
from fleetmeter_warehouse.reports.statements.tables import whole_rows
from fleetmeter_warehouse.reports.statements.tally import MonthSums
from fleetmeter_warehouse.sql import render

# A node's further tenants are kept as one sum, since every closing is held in memory.
NODE_TENANTS_MAX = 100

_BUDGET_SCOPES = ("job", "user", "key_id")


def with_workings(reader: Reader, stated: Statement) -> Statement:
    if stated.closed:
        return stated
    month = stated.closing.month
    period = period_of(reader.snapshot, month)
    workings = Workings(
        tuple(_node_rates(reader, period)),
        tuple(_node_uses(reader, month)),
        _due_by_tenant(statement(reader, month_after(month, -1))),
        tuple(_budgets(reader, period)),
    )
    return replace(stated, closing=msgspec.structs.replace(stated.closing, workings=workings))


def _node_rates(reader: Reader, period: TimeRange) -> Iterator[NodeRate]:
    days = render(views()["node_costs"].template, reader.snapshot, **span_parts(reader.snapshot, period))
    for row in reader.fetch(render(template("statements/node_rates"), reader.snapshot, days=days)).to_pylist():
        yield NodeRate(**row)


def _node_uses(reader: Reader, month: str) -> Iterator[NodeUse]:
    nodes = defaultdict[str, dict[str | None, dict[str, int]]](dict)
    shares = MonthSums.of(reader, terms_of(reader.snapshot, month)).shares
    shares = shares.rename_columns({"microseconds": "gpu_microseconds"})
    summed = ("gpu_microseconds", "picos", "idle_picos")
    for share in whole_rows(added_up([shares.select(["node", "tenant", *summed])], summed).sort_by("node")):
        nodes[share["node"]][share["tenant"]] = {name: share[name] for name in summed}
    for node, tenants in nodes.items():
        idle, rest = tenants.pop(None), Counter[str]()
        for place, (tenant, sums) in enumerate(sorted(tenants.items(), key=lambda item: (-item[1]["picos"], item[0]))):
            if place < NODE_TENANTS_MAX:
                yield NodeUse(node, tenant, False, **sums)
            else:
                rest.update(sums)
        if rest:
            yield NodeUse(node, None, False, **rest)
        yield NodeUse(node, None, True, **idle)


def _due_by_tenant(stated: Statement) -> tuple[tuple[str | None, Decimal], ...]:
    cents = Counter[str | None]()
    for part in shown_parts(whole_lines(stated), None):
        cents[part.line.payer.tenant] += cents_of(part.line)["amount_due"]
    return tuple((tenant, scaled(due, stated.closing.places)) for tenant, due in cents.items() if due)


def _budgets(reader: Reader, period: TimeRange) -> Iterator[BudgetUse]:
    """Each as it stood at the month's end, or as it stands if it was first set later. A daily one has its worst day."""
    assert period.until
    budgets = reader.snapshot.controls(Budget)
    standing = latest(budgets) | latest(budget for budget in budgets if budget.when < period.until)

    @cache
    def spent(keys: tuple[str, ...], per: str) -> dict[tuple[str, ...], Decimal]:
        selection = Selection(replace(period, since=None) if per == "total" else period)
        rows = totals(reader, selection, keys, "day" if per == "day" else None, ["cost"]).sort_by("cost")
        return {tuple(row[key] for key in keys): row["cost"] for row in rows.to_pylist()}

    for budget in sorted(standing.values(), key=lambda budget: [name or "" for name in budget.subject]):
        if budget.limit is not None:
            scope = {name: value for name in _BUDGET_SCOPES if (value := getattr(budget, name))}
            cost = spent(("tenant", *scope), budget.per).get((budget.tenant, *scope.values()), Decimal(0))
            named = " ".join(f"{name.removesuffix('_id')} {value}" for name, value in scope.items()) or None
            yield BudgetUse(budget.tenant, named, budget.per, budget.when, to_picos(budget.limit), to_picos(cost))
