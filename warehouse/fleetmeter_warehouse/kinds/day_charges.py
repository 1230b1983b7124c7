"""The rows of `statements/charges.sql` for one UTC day's compacted files of calls."""

import pyarrow as pa

from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.schema import MONEY, Kind

_TEXTS = ("tenant", "provider", "model", "priced_node", "locality", "service_tier", "region", "served_model")
_COUNTS = ("calls", "billed_calls", "unpriced_calls", "untimed_calls", "calls_with_quantities", "plain_input_tokens")

SCHEMA = pa.schema(
    {
        **dict.fromkeys((*_TEXTS, "advisor_model", "quantity_name"), pa.string()),
        **dict.fromkeys(("charged", "tokens_estimated", "reports_cost", "reports_only_cost"), pa.bool_()),
        **dict.fromkeys(("stretch_us", "epoch_us", "minute_of_week", "tier", "advisor_tier"), pa.int64()),
        **{f"total_{name}": pa.decimal128(38, 0) for name in (*_COUNTS, *TOKENS, "microseconds", "quantity")},
        "total_cost": MONEY,
    }
)

KIND = Kind("day_charges", SCHEMA, is_derived=True)
