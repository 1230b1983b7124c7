"""Calls, tokens, seconds and cost."""

from collections.abc import Sequence
from decimal import Decimal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_warehouse.reports.buckets import Bucket
from fleetmeter_warehouse.reports.formats import to_json
from fleetmeter_warehouse.reports.planner import in_order, totals
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Answer, Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.rollups import USAGE

DEFAULT_BY = "tenant,model"


def usage(
    reader: Reader, selection: Selection, by: Sequence[str], bucket: Bucket | None = None, top: int | None = None
) -> tuple[pa.Table, pa.Table]:
    """The rows, and one more that is their total. `top` keeps the costliest rows, and leaves the total whole."""
    if top and bucket:
        raise BadParameter("top", "cannot be used with bucket.")
    rows = totals(reader, selection, by, bucket, USAGE, top)
    reader.check_size(min(len(rows), top or len(rows)))
    every = totals(reader, selection, (), None, USAGE) if top else rows
    total = pa.table({name: pa.array([pc.sum(every[name], min_count=0)], every[name].type) for name in USAGE})
    if top and len(rows):
        order = [("cost", "descending"), ("calls", "descending"), *((key, "ascending") for key in by)]
        rows = rows.take(pc.select_k_unstable(rows, top, order))
    else:
        rows = in_order(rows, by, bucket) if by or bucket else total
    return _for_people(rows), _for_people(total)


def usage_with_total(
    reader: Reader, selection: Selection, by: Sequence[str], bucket: Bucket | None = None, top: int | None = None
) -> Answer:
    rows, total = usage(reader, selection, by, bucket, top)
    return Answer(rows, {"total": msgspec.Raw(to_json(total, selection.period.zone)[1:-1])})


def _for_people(rows: pa.Table) -> pa.Table:
    seconds = pc.multiply(rows["microseconds"].cast(pa.decimal128(19, 0)), Decimal("0.000001"))
    rows = rows.set_column(rows.column_names.index("microseconds"), "seconds", seconds)
    # A cost of which nothing is known is not zero.
    unknown = pc.and_(pc.equal(rows["unpriced_calls"], rows["calls"]), pc.greater(rows["calls"], 0))
    cost = pc.if_else(unknown, pa.scalar(None, rows["cost"].type), rows["cost"])
    return rows.set_column(rows.column_names.index("cost"), "cost", cost)
