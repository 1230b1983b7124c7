"""The statement as a workbook, in which an amount due can be followed to its prices and its nodes."""

import io
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
from xlsxwriter import Workbook

from fleetmeter_core.dimensions import COST_CENTER, tag_name
from fleetmeter_core.events.finance import Closing, Idle, Workings
from fleetmeter_core.price_book import from_picos
from fleetmeter_core.times import time_zone
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown
from fleetmeter_warehouse.reports.statements.cents import scaled
from fleetmeter_warehouse.reports.statements.charges import REPORTED_COST
from fleetmeter_warehouse.reports.statements.rows import DUE, Metered, shown_parts, statement_rows
from fleetmeter_warehouse.reports.statements.sheets import Column, add_sheet
from fleetmeter_warehouse.reports.statements.summary import summary_rows
from fleetmeter_warehouse.rollups import HOUR_US

# `_MONEY` stands for the format that has the currency's places.
_COUNT, _MONEY, _HOURS, _PERCENT = "#,##0", "money", "#,##0.00", "0.0%"
_PRICE, _TIME = "#,##0.00##########", "yyyy-mm-dd hh:mm"
# A spreadsheet has 1,048,576, and the titles, totals and notes need a few.
_ROWS_MAX = 1_048_000

type Row = dict[str, Any]


class Sheet(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()


# A column that is not listed holds text, and is headed by its name.
_COLUMNS = {
    "cost_center": Column("Cost centre"),
    "amount_due": Column("Amount due", _MONEY),
    "due_at_price": Column("Calls at their price", _MONEY),
    "due_at_gpu_cost": Column("Calls at their GPU cost", _MONEY),
    "markup": Column("Markup or discount", _MONEY),
    "adjustments": Column("Adjustments", _MONEY),
    "due_before": Column("Due the month before", _MONEY),
    "change": Column("Change", _MONEY),
    "charges": Column("Charges", _MONEY),
    "of_which_corrections": Column("Of which corrections", _MONEY),
    "allocated_gpu_cost": Column("Allocated GPU cost", _MONEY),
    "of_which_idle": Column("Of which idle", _MONEY),
    "gpu_seconds": Column("GPU-seconds", _COUNT),
    "call_seconds": Column("Call seconds", _COUNT),
    "calls": Column("Calls", _COUNT),
    "input_tokens": Column("Input tokens", _COUNT),
    "cached_tokens": Column("Of which cached", _COUNT),
    "cache_write_tokens": Column("Of which cache writes", _COUNT),
    "output_tokens": Column("Output tokens", _COUNT),
    "reasoning_tokens": Column("Of which reasoning", _COUNT),
    "unpriced_calls": Column("Unpriced calls", _COUNT),
    "estimated_calls": Column("Estimated calls", _COUNT),
    "estimated_tokens": Column("Estimated tokens", _COUNT),
    "meter": Column("Charged for"),
    "valid_from": Column("Price from", _TIME, summed=False),
    "unit_price": Column("Price", _PRICE, summed=False),
    "quantity": Column("Quantity", _COUNT, summed=False),
    "amount": Column("Charge before rounding", "#,##0.000000"),
    "list_price": Column("List price", _PRICE, summed=False),
    "markup_percent": Column("Markup, in %", "0.0###", summed=False),
    "since": Column("From", _TIME, summed=False),
    "until": Column("Until", _TIME, summed=False),
    "gpus": Column("GPUs", "General", summed=False),
    "hours": Column("Hours", _HOURS),
    "per_gpu_hour": Column("Per GPU-hour", "#,##0.00####", summed=False),
    "cost": Column("Cost", _MONEY),
    "gpu_hours": Column("GPU-hours", _HOURS),
    "part": Column("Part of the node's cost", _PERCENT, summed=False),
    "idle_share": Column("Idle cost, if shared", _MONEY),
    "scope": Column("For"),
    "set_at": Column("Set on", _TIME, summed=False),
    "limit": Column("Limit", _MONEY, summed=False),
    "spent": Column("Spent", _MONEY, summed=False),
    "used": Column("Used", _PERCENT, summed=False),
}
_DUE = ("amount_due", *DUE[:-1])
_USE = ("calls", "input_tokens", "output_tokens", "unpriced_calls", "estimated_tokens")
_GPU_COST = ("allocated_gpu_cost", "of_which_idle", "gpu_seconds")
_LINE = ("line", "corrects", "tenant", "provider", "model")
_DETAIL = (
    *("charges", *_GPU_COST, "call_seconds", "calls", "input_tokens", "cached_tokens", "cache_write_tokens"),
    *("output_tokens", "reasoning_tokens", "unpriced_calls", "estimated_calls", "estimated_tokens"),
)
_PRICES = ("meter", "valid_from", "unit_price", "per", "quantity", "amount")
_CHARGES_NOTES = (
    "Charges are the calls at their prices. Allocated GPU cost is their share of what the hardware cost.",
    "They are two views of the same use, so do not add them together. Unpriced calls are not in the charges.",
)
_DUE_NOTES = (
    "The amount due is the sum of the four columns after it. Detail has it for each model and adjustment.",
    "Prices has each price and quantity behind it, and Node split each node's part of the GPU cost.",
)
_SPLIT_NOTES = ("A node's busy time is split by the work that each call caused. Corrections are not in these amounts.",)
_BUDGET_NOTES = (
    "A budget counts calls at their prices. A daily one shows its costliest day, and a total one all so far.",
)


def workbook(breakdown: Breakdown, idle: Idle | None = None) -> bytes:
    closing, lines = breakdown.statement.closing, statement_rows(breakdown, idle)
    prices = list(_prices(breakdown, idle))
    sheets = list((_sheets if closing.local_calls else _sheets_of_charges)(breakdown, lines, prices))
    if max(len(sheet.rows) for sheet in sheets) > _ROWS_MAX:
        raise BadParameter("by", f"a sheet holds {_ROWS_MAX:,} rows, and this needs more. Export it as CSV or Parquet.")
    closed_on = f"Closed on {_local(closing, closing.when):%Y-%m-%d}"
    titles = (
        f"{closing.issuer}: statement for {closing.month}",
        f"{closed_on if breakdown.statement.closed else 'Open, so it may change'}. "
        f"Amounts are in {closing.currency}, and the time zone is {closing.timezone}.",
    )
    output = io.BytesIO()
    with Workbook(output, {"in_memory": True}) as book:
        # With the clock's time in it, a closed month's file would differ each time.
        book.set_properties({"title": titles[0], "created": closing.when})
        for name, columns, rows, notes in sheets:
            add_sheet(book, name, titles, {key: _column(key, closing.places) for key in columns}, rows, notes)
    return output.getvalue()


def _column(key: str, places: int) -> Column:
    column = _COLUMNS.get(key) or Column(f"Tag {tag}" if (tag := tag_name(key)) else key.replace("_", " ").capitalize())
    return column._replace(number_format=f"#,##{0:.{places}f}") if column.number_format == _MONEY else column


def _sheets(breakdown: Breakdown, lines: pa.Table, prices: list[Row]) -> Iterator[Sheet]:
    closing, filters = breakdown.statement.closing, breakdown.filters
    # They are kept by tenant, so they would not match lines that were chosen by anything else.
    workings = closing.workings if filters.columns <= {"tenant"} else None
    summary = _summary(lines, dict(workings.due_before) if workings else {}, filters)
    compared = ("due_before", "change") if workings else ()
    columns = ("tenant", *_DUE, "of_which_corrections", *compared, "charges", *_GPU_COST[:2], *_USE)
    yield Sheet("Summary", columns, summary, (*_DUE_NOTES, *_CHARGES_NOTES))
    if has_centers := lines[COST_CENTER].null_count < len(lines):
        for name, by in (("Cost centres", [COST_CENTER]), ("Tenants by cost centre", [COST_CENTER, "tenant"])):
            rows = [row | {COST_CENTER: row[COST_CENTER] or "(none)"} for row in summary_rows(lines, by).to_pylist()]
            owing = [row for row in rows if row["calls"] or any(row[name] for name in _DUE)]
            yield Sheet(name, (*by, *_DUE, "of_which_corrections"), owing)
    named = (*_LINE, *breakdown.by, *[COST_CENTER] * has_centers, *["reason"] * any(lines["reason"].to_pylist()))
    yield Sheet("Detail", (*named, *_DUE, *_DETAIL), lines.to_pylist())
    yield Sheet("Prices", (*_LINE[1:], *breakdown.by, *_PRICES, "list_price", "markup_percent"), prices)
    if workings:
        yield from (sheet for sheet in _sheets_of_workings(closing, workings, filters) if sheet.rows)


def _sheets_of_charges(breakdown: Breakdown, lines: pa.Table, prices: list[Row]) -> Iterator[Sheet]:
    """A month that was closed before statements had an amount due exports as it did."""
    summary = _summary(lines, {}, breakdown.filters)
    yield Sheet("Summary", ("tenant", "charges", "of_which_corrections", *_GPU_COST, *_USE), summary, _CHARGES_NOTES)
    yield Sheet("Detail", (*_LINE, *breakdown.by, *_DETAIL), lines.to_pylist())
    yield Sheet("Prices", (*_LINE[1:], *breakdown.by, *_PRICES), prices)


def _summary(lines: pa.Table, due_before: dict[str | None, Decimal], filters: Filters) -> list[Row]:
    """A tenant that owed something only in the month before has a row too, so that both totals are whole."""
    summed = summary_rows(lines, ["tenant"])
    rows: dict[str | None, Row] = {
        tenant: dict.fromkeys(summed.column_names, 0) for tenant in due_before if filters.pass_one({"tenant": tenant})
    }
    rows |= {row["tenant"]: row for row in summed.to_pylist()}
    for tenant, row in rows.items():
        before = due_before.get(tenant, 0)
        row.update(tenant=tenant or "(idle)", due_before=before, change=row["amount_due"] - before)
    return [rows[tenant] for tenant in sorted(rows, key=lambda tenant: (tenant is None, tenant))]


def _sheets_of_workings(closing: Closing, workings: Workings, filters: Filters) -> Iterator[Sheet]:
    """A tenant's own workbook has its shares and its budgets, and nothing of the others'."""
    rates, bills = [], dict[str, Decimal]()
    for rate in workings.node_rates:
        times = {"since": _local(closing, rate.since), "until": _local(closing, rate.until)}
        rates.append(rate._asdict() | times | {"hours": Decimal(rate.microseconds) / HOUR_US})
        bills[rate.node] = bills.get(rate.node, 0) + rate.cost
    if not filters.values:
        yield Sheet("Nodes", ("node", "since", "until", "gpus", "hours", "per_gpu_hour", "cost"), rates)
    uses = [
        {
            "node": use.node,
            "tenant": use.tenant or ("(idle)" if use.is_idle else "(all others)"),
            "gpu_hours": Decimal(use.gpu_microseconds) / HOUR_US,
            "part": from_picos(use.picos) / bills[use.node] if bills.get(use.node) else None,
            "cost": from_picos(use.picos),
            "idle_share": from_picos(use.idle_picos),
        }
        for use in workings.node_uses
        if filters.pass_one(use._asdict())
    ]
    yield Sheet("Node split", ("node", "tenant", "gpu_hours", "part", "cost", "idle_share"), uses, _SPLIT_NOTES)
    budgets = [
        budget._asdict()
        | {
            "set_at": _local(closing, budget.set_at),
            "limit": from_picos(budget.limit_picos),
            "spent": from_picos(budget.spent_picos),
            "used": Decimal(budget.spent_picos) / budget.limit_picos if budget.limit_picos else None,
        }
        for budget in workings.budgets
        if filters.pass_one(budget._asdict())
    ]
    yield Sheet("Budgets", ("tenant", "scope", "per", "set_at", "limit", "spent", "used"), budgets, _BUDGET_NOTES)


def _prices(breakdown: Breakdown, idle: Idle | None) -> Iterator[Row]:
    closing = breakdown.statement.closing
    for line, labels, _ in shown_parts(breakdown, idle):
        # Calls that are due at their GPU cost have a price only if it makes charges.
        for rate, quantity in (item for item in line.metered if line.terms.basis == "price" or item[0].picos):
            metered = Metered.of(rate.meter, quantity, rate.picos)
            yield {
                "corrects": None if line.month == closing.month else line.month,
                **line.payer._asdict(),
                **labels,
                "meter": "uncached input tokens" if rate.meter == "input_tokens" else rate.meter.replace("_", " "),
                "valid_from": rate.valid_from and _local(closing, rate.valid_from),
                "per": {"seconds": "second", REPORTED_COST: None}.get(rate.meter, "million"),
                "list_price": metered.unit_price if rate.list_picos is None else scaled(rate.list_picos, 12),
                "markup_percent": line.terms.markup_percent or None,
                **metered._asdict(),
            }


def _local(closing: Closing, time: datetime) -> datetime:
    """A spreadsheet's times have no zone."""
    return time.astimezone(time_zone(closing.timezone)).replace(tzinfo=None)
