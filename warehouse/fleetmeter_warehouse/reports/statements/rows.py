"""A statement's lines as a reader sees them: with idle time apart or shared out."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

import pyarrow as pa

from fleetmeter_core.events.finance import Figures, Rate
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown, Part
from fleetmeter_warehouse.reports.statements.cents import scaled
from fleetmeter_warehouse.reports.statements.gpu_cost import IDLE, SECONDS
from fleetmeter_warehouse.rollups import TOKENS

Idle = Literal["line", "share"]

CENTS = pa.decimal128(38, 2)
CAVEATS = ("unpriced_calls", "estimated_calls", "estimated_tokens")
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("month", "line", "corrects", "tenant", "provider", "model")),
        *((name, pa.int64()) for name in ("calls", *TOKENS)),
        *((name, SECONDS) for name in ("call_seconds", "gpu_seconds")),
        *((name, CENTS) for name in ("charges", "allocated_gpu_cost", "of_which_idle")),
        ("currency", pa.string()),
        *((name, pa.int64()) for name in CAVEATS),
    ]
)


class Metered(NamedTuple):
    """A quantity at a rate. `amount` is exactly `units` times `unit_price`."""

    quantity: Decimal
    units: Decimal
    unit_price: Decimal
    amount: Decimal

    @classmethod
    def of(cls, rate: Rate, quantity: int) -> Metered:
        counted = scaled(quantity, 6 if rate.meter == "seconds" else 0)
        return cls(counted, scaled(quantity, 6), scaled(rate.picos, 12), scaled(quantity * rate.picos, 18))


def shown_parts(breakdown: Breakdown, idle: Idle) -> Iterator[Part]:
    """On these `gpu_cents` is all that the line is allocated, and `idle_cents` the part of it that was idle."""
    for part in breakdown.parts:
        line = part.line
        figures = line.figures._replace(gpu_picos=0, idle_picos=0)
        if idle == "line":
            figures = figures._replace(idle_cents=figures.gpu_cents if line.payer == IDLE else 0)
        elif line.payer == IDLE:
            figures = Figures(gpu_cents=figures.idle_cents, idle_cents=figures.idle_cents)
        else:
            figures = figures._replace(gpu_cents=figures.gpu_cents + figures.idle_cents)
        if line.metered or any(figures):
            yield part._replace(line=line._replace(figures=figures))


def statement_rows(breakdown: Breakdown, idle: Idle = "line") -> pa.Table:
    closing, rows = breakdown.statement.closing, []
    for (month, payer, figures, _), labels, is_remainder in shown_parts(breakdown, idle):
        corrects = None if month == closing.month else month
        rows.append(
            {
                "month": closing.month,
                "line": "remainder"
                if is_remainder
                else "correction"
                if corrects
                else "idle"
                if payer == IDLE
                else "usage",
                "corrects": corrects,
                **payer._asdict(),
                **labels,
                **figures._asdict(),
                "call_seconds": scaled(figures.microseconds, 6),
                "gpu_seconds": None if payer == IDLE and idle == "share" else scaled(figures.gpu_microseconds, 6),
                "charges": scaled(figures.charges_cents, 2),
                "allocated_gpu_cost": scaled(figures.gpu_cents, 2),
                "of_which_idle": scaled(figures.idle_cents, 2),
                "currency": closing.currency,
            }
        )
    fields, place = list(SCHEMA), SCHEMA.get_field_index("model") + 1
    fields[place:place] = [pa.field(name, pa.string()) for name in breakdown.by]
    return pa.Table.from_pylist(rows, pa.schema(fields))
