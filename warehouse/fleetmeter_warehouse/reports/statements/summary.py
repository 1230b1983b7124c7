"""What each tenant or cost centre owes on a month's statement."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import COST_CENTER
from fleetmeter_core.events.fields import doc
from fleetmeter_core.events.finance import Idle, Payer
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.reader import Answer, Reader
from fleetmeter_warehouse.reports.selection import Filters, parse_by
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown, Part, break_down
from fleetmeter_warehouse.reports.statements.rows import CAVEATS, COSTS, DUE, statement_rows
from fleetmeter_warehouse.reports.statements.statement import statement

DEFAULT_BY = f"{COST_CENTER},tenant"
SUMMED = (*DUE, "of_which_corrections", *COSTS, "gpu_seconds", "calls", "input_tokens", "output_tokens", *CAVEATS)

_OF_CHANGES = ("line", "corrects", COST_CENTER, *Payer._fields, "entry", "reason", "calls", "amount_due")


class Total(msgspec.Struct):
    amount_due: Decimal
    adjustments: Decimal
    of_which_corrections: Decimal
    charges: Decimal
    allocated_gpu_cost: Decimal
    of_which_idle: Decimal
    calls: int
    unpriced_calls: Annotated[int, doc("Of the month's own calls, as are the estimated tokens")]
    estimated_tokens: int


class Overview(msgspec.Struct):
    month: str
    since: datetime
    until: datetime
    timezone: str
    currency: str
    closed: bool
    closed_at: datetime | None
    corrects: Annotated[list[str], doc("The earlier months that it has corrections for")]
    total: Annotated[Total | None, doc("Null if it has no lines")]
    uncosted_calls: Annotated[int, doc("Those of lines that are due at their GPU cost, and have none")] = 0


def statement_summary(
    reader: Reader, filters: Filters, month: str, by: str = DEFAULT_BY, idle: Idle | None = None
) -> Answer:
    """`by` is as a user gives it. Beside the rows are the `Overview`, and the corrections and adjustments."""
    keys = parse_by(by)
    breakdown = break_down(reader, statement(reader, month), keys, filters)
    lines = statement_rows(breakdown, idle)
    changes = lines.filter(pc.or_(pc.is_valid(lines["corrects"]), pc.is_valid(lines["entry"]))).select(_OF_CHANGES)
    reader.check_size(len(changes))
    listed = [row | {"amount_due": str(row["amount_due"])} for row in changes.to_pylist()]
    return Answer(summary_rows(lines, keys), msgspec.to_builtins(overview(breakdown, lines)) | {"changes": listed})


def overview(breakdown: Breakdown, lines: pa.Table) -> Overview:
    """`lines` are its `statement_rows`."""
    closed, closing = breakdown.statement.closed, breakdown.statement.closing
    own = lines.filter(pc.is_null(lines["corrects"]))
    caveats = {name: pc.sum(own[name], min_count=0).as_py() for name in CAVEATS}
    return Overview(
        **{name: getattr(closing, name) for name in ("month", "since", "until", "timezone", "currency")},
        closed=closed,
        closed_at=closing.when if closed else None,
        corrects=sorted(pc.unique(lines["corrects"]).drop_null().to_pylist()),
        total=msgspec.convert(summary_rows(lines, ()).to_pylist()[0] | caveats, Total) if len(lines) else None,
        uncosted_calls=sum(part.line.figures.calls for part in breakdown.parts if _is_uncosted(part, closing.month)),
    )


def _is_uncosted(part: Part, month: str) -> bool:
    line, figures = part.line, part.line.figures
    is_at_gpu_cost = line.month == month and line.terms.basis == "gpu_cost" and not part.is_remainder
    return is_at_gpu_cost and figures.output_tokens > 0 and not figures.gpu_microseconds


def summary_rows(lines: pa.Table, by: Sequence[str]) -> pa.Table:
    """Sums of `statement_rows`. Without lines there is no row, even for the total."""
    is_own, due = pc.is_null(lines["corrects"]), lines["amount_due"]
    lines = lines.append_column("of_which_corrections", pc.if_else(is_own, pa.scalar(0, due.type), due))
    summed = lines.select([*by, *SUMMED])
    rows = added_up([summed], SUMMED).select(summed.column_names).cast(summed.schema)
    return rows.sort_by([(key, "ascending") for key in by]) if by else rows.slice(0, len(lines))
