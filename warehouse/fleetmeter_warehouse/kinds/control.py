import pyarrow as pa

from fleetmeter_warehouse.schema import TIME, Kind, column

KIND = Kind(
    "control",
    pa.schema(
        [
            column("type", pa.string(), "The control event's type"),
            column("id", pa.string(), "The control event's id"),
            column("set_at", TIME, "When it was decided"),
            column("body", pa.string(), "The whole event as JSON"),
        ]
    ),
)
