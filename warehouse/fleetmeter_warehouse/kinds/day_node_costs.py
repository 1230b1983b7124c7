"""The rows of `views/parts/node_costs.sql` for one billing day."""

import pyarrow as pa

from fleetmeter_warehouse.schema import Kind

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("node", "tenant", "provider", "model"), pa.string()),
        "stretch_us": pa.int64(),
        "head": pa.string(),
        **{f"total_{name}": pa.decimal128(38, 0) for name in ("gpu_microseconds", "picos", "tokens")},
    }
)

KIND = Kind("day_node_costs", SCHEMA, is_derived=True)
