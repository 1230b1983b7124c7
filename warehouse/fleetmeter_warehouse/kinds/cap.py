import pyarrow as pa

from fleetmeter_core.aimd import Cap
from fleetmeter_warehouse.schema import TIME, Kind, column

# The rest of what the AIMD rule remembers, so that a worker that restarts goes on where the last one stopped.
STATE_COLUMNS = Cap._fields[1:]

KIND = Kind(
    "cap",
    pa.schema(
        [
            column("credential", pa.string(), "The label of the remote key"),
            column("changed_at", TIME, "When the call that changed the cap ended"),
            column("cap", pa.int64(), "How many calls the whole fleet may have in flight from then on"),
            column("reason", pa.string(), "429, 5xx or recovery"),
            ("sequence", pa.int64()),
            *((name, pa.int64()) for name in STATE_COLUMNS),
        ]
    ),
    time_column="changed_at",
)
