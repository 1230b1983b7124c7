"""The ranges of each spool's calls that have reached the ledger. `fleetmeter_core.spool_counts` explains them."""

from collections.abc import Iterable

import msgspec
import pyarrow as pa

from fleetmeter_core.spool_counts import SpoolCount, joined
from fleetmeter_warehouse.schema import TIME, Kind

# In the order of SpoolCount's fields.
_SCHEMA = pa.schema(
    [
        ("node", pa.string()),
        ("record_key", pa.string()),
        ("opened_at", TIME),
        ("first_call", pa.int64()),
        ("end_call", pa.int64()),
        ("started_at", TIME),
        ("ended_at", TIME),
        ("spool_closed", pa.bool_()),
    ]
)


def count_rows(counts: Iterable[SpoolCount]) -> pa.Table:
    """There must be at least one count."""
    columns = zip(*map(msgspec.structs.astuple, joined(counts)), strict=True)
    return pa.table(list(columns), schema=_SCHEMA)


def _condense(rows: pa.Table) -> pa.Table:
    in_order = rows.sort_by([("first_call", "ascending"), ("ended_at", "ascending")]).columns
    columns = (values.cast(pa.int64()) if values.type == TIME else values for values in in_order)
    return count_rows(map(SpoolCount, *(values.to_pylist() for values in columns), strict=True))


KIND = Kind("spool_count", _SCHEMA, "ended_at", condense=_condense)
