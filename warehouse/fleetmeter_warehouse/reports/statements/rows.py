"""A statement's lines as a reader sees them: with idle time apart or shared out."""

from collections.abc import Iterator
from decimal import Decimal
from operator import add
from typing import Any, NamedTuple

import pyarrow as pa

from fleetmeter_core.dimensions import COST_CENTER
from fleetmeter_core.events.finance import Figures, Idle, Line, Payer
from fleetmeter_core.quantities import CALLS
from fleetmeter_core.tariff import MILLION
from fleetmeter_warehouse.reports.formats import money_type
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown, Part
from fleetmeter_warehouse.reports.statements.cents import nearest, scaled
from fleetmeter_warehouse.reports.statements.charges import REPORTED_COST
from fleetmeter_warehouse.reports.statements.gpu_cost import SECONDS
from fleetmeter_warehouse.reports.statements.tables import in_smallest_units
from fleetmeter_warehouse.reports.statements.tally import IDLE_ITEM
from fleetmeter_warehouse.reports.statements.unstated import ADDED
from fleetmeter_warehouse.rollups import TOKENS

CAVEATS = ("unpriced_calls", "estimated_calls", "estimated_tokens")
# The last is the sum of the others.
DUE = ("due_at_price", "due_at_gpu_cost", "markup", "adjustments", "amount_due")
COSTS = ("charges", "allocated_gpu_cost", "of_which_idle")

# A meter's unit, the decimal places that its quantity is counted in, and the power of ten that its price is for.
_TOKENS, _UNITS_OF_OTHERS = ("Tokens", 0, 6), ("Units", 0, 6)
_UNITS = {
    "seconds": ("Seconds", 6, 0),
    "gpu_seconds": ("GPU-Seconds", 6, 0),
    "unpriced_calls": ("Requests", 0, 0),
    CALLS: ("Requests", 0, 6),
}


class Metered(NamedTuple):
    """A quantity at a rate. `amount` is exactly `units` times `unit_price`."""

    quantity: Decimal
    units: Decimal
    unit_price: Decimal
    amount: Decimal
    # What `quantity` and `units` count.
    unit: str
    pricing_unit: str

    @classmethod
    def of(cls, meter: str, quantity: int, picos: int) -> Metered:
        if meter == REPORTED_COST:
            # It has no quantity but the amount itself, so it is one unit at that price.
            sign, price = Decimal(-1 if quantity < 0 else 1), scaled(nearest(abs(quantity) * picos, MILLION), 12)
            return cls(sign, sign, price, sign * price, "Units", "Units")
        unit, places, block = _UNITS.get(meter, _TOKENS if meter.endswith("_tokens") else _UNITS_OF_OTHERS)
        units = scaled(quantity, places + block)
        amount = scaled(quantity * picos, places + block + 12)
        pricing_unit = f"{10**block} {unit}" if block else unit
        return cls(scaled(quantity, places), units, scaled(picos, 12), amount, unit, pricing_unit)


def shown_parts(breakdown: Breakdown, idle: Idle | None) -> Iterator[Part]:
    """On these `gpu_cents` is all that the line is allocated, `idle_cents` the part of it that was idle, and
    `added_cents` its markup or adjustment. Without `idle`, each month goes by its own rule.
    """
    for part in breakdown.parts:
        line = part.line
        rule, is_idle = idle or breakdown.statement.idle_rules[line.month], (line.payer, line.terms) == IDLE_ITEM
        added = getattr(line.figures, ADDED[rule])
        figures = line.figures._replace(gpu_picos=0, idle_picos=0, added_cents=added, added_with_idle_cents=0)
        if rule == "line":
            figures = figures._replace(idle_cents=figures.gpu_cents if is_idle else 0)
        elif is_idle:
            figures = Figures(gpu_cents=figures.idle_cents, idle_cents=figures.idle_cents)
        else:
            figures = figures._replace(gpu_cents=figures.gpu_cents + figures.idle_cents)
        if line.metered or any(figures):
            yield part._replace(line=line._replace(figures=figures))


def cents_of(line: Line) -> dict[str, int]:
    """The `COSTS` and the `DUE` of a line from `shown_parts`."""
    figures, basis = line.figures, line.terms.basis
    due = (
        figures.charges_cents * (basis == "price"),
        figures.gpu_cents * (basis == "gpu_cost"),
        *((0, figures.added_cents) if line.terms.entry else (figures.added_cents, 0)),
    )
    costs = figures.charges_cents, figures.gpu_cents, figures.idle_cents
    return dict(zip((*COSTS, *DUE), (*costs, *due, sum(due)), strict=True))


def statement_rows(breakdown: Breakdown, idle: Idle | None = None) -> pa.Table:
    """Lines that differ only in their basis or their markup are one row."""
    closing, rules = breakdown.statement.closing, breakdown.statement.idle_rules
    sums: dict[tuple[Any, ...], tuple[int, ...]] = {}
    for part in shown_parts(breakdown, idle):
        month, payer, figures, _, terms = line = part.line
        is_shared_out = (payer, terms) == IDLE_ITEM and (idle or rules[month]) == "share"
        labels = {COST_CENTER: terms.cost_center, **part.labels}
        corrects = None if month == closing.month else month
        key = (_kind(part, closing.month), corrects, *payer, terms.entry, terms.reason, is_shared_out, *labels.values())
        numbers = (*figures, *cents_of(line).values())
        sums[key] = tuple(map(add, sums[key], numbers, strict=True)) if key in sums else numbers
    schema = _schema(breakdown)
    if not sums:
        return schema.empty_table()
    keys = ("line", "corrects", *Payer._fields, "entry", "reason", "is_shared_out", *labels)
    texts = dict(zip(keys, zip(*sums, strict=True), strict=True))
    wholes = dict(zip((*Figures._fields, *COSTS, *DUE), zip(*sums.values(), strict=True), strict=True))
    gpu_us = [None if out else us for us, out in zip(wholes["gpu_microseconds"], texts["is_shared_out"], strict=True)]
    columns = texts | wholes | {"month": [closing.month] * len(sums), "currency": [closing.currency] * len(sums)}
    columns |= {"call_seconds": wholes["microseconds"], "gpu_seconds": gpu_us}
    return pa.table([in_smallest_units(columns[field.name], field.type) for field in schema], schema=schema)


def exported_rows(breakdown: Breakdown, idle: Idle | None = None) -> pa.Table:
    """A month that was closed before statements had an amount due exports as it did."""
    rows = statement_rows(breakdown, idle)
    if breakdown.statement.closing.local_calls:
        return rows
    return rows.select(range(rows.column_names.index(CAVEATS[-1]) + 1))


def _kind(part: Part, month: str) -> str:
    line = part.line
    if part.is_remainder:
        return "remainder"
    if line.month != month:
        return "correction"
    return line.terms.basis if line.terms.entry else "usage" if line.payer.tenant else "idle"


def _schema(breakdown: Breakdown) -> pa.Schema:
    money = money_type(breakdown.statement.closing.places)
    texts = ("month", "line", "corrects", "tenant", "provider", "model", *breakdown.by)
    columns = [
        *((name, pa.string()) for name in texts),
        *((name, pa.int64()) for name in ("calls", *TOKENS)),
        *((name, SECONDS) for name in ("call_seconds", "gpu_seconds")),
        *((name, money) for name in COSTS),
        ("currency", pa.string()),
        *((name, pa.int64()) for name in CAVEATS),
        (COST_CENTER, pa.string()),
        *((name, money) for name in DUE),
        *((name, pa.string()) for name in ("entry", "reason")),
    ]
    return pa.schema(dict(columns))
