import pyarrow as pa

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_core.events.traffic import CALL
from fleetmeter_warehouse.schema import MONEY, column, kind_of

KIND = kind_of(
    CALL,
    column("original_tenant", pa.string(), "The tenant that the call came with, if it was reassigned"),
    column("seen_by", pa.string(), "The senders whose observations make up the call. Null if it came as a call"),
    column("summed_microseconds", pa.int64(), "On a sum that retention made: its calls' times from send to end"),
    column(
        "cost",
        MONEY,
        "The charge at the price of ended_at. Null for a remote call that lacks a rate",
    ),
    dictionary_columns=(
        *DIMENSIONS,
        *("status", "locality", "credential", "operation", "attempt", "hardware", "quantization", "slots"),
        *("import_id", "source", "tags.key_value.key", "tags.key_value.value", "original_tenant", "seen_by"),
        *("served_model", "service_tier", "region", "advisor_model", "reported_currency", "quantities.key_value.key"),
    ),
)
