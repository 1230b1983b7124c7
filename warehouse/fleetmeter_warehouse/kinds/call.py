import pyarrow as pa

from fleetmeter_core.events.traffic import Call, Timing
from fleetmeter_warehouse.schema import MONEY, Kind, column, event_columns

CALL_COLUMNS = event_columns(Call)
TIMING_COLUMNS = [field for field in event_columns(Timing) if field.name != "id"]

KIND = Kind(
    "call",
    pa.schema(
        [
            *CALL_COLUMNS,
            *TIMING_COLUMNS,
            column("cost", MONEY, "The charge at the price of ended_at. Null for a remote model with no price"),
        ]
    ),
    time_column="ended_at",
    dictionary_columns=(
        *("node", "provider", "model", "tenant", "job", "outcome", "status", "locality", "credential", "operation"),
        *("attempt", "hardware", "quantization", "slots", "import_id", "source"),
    ),
)
