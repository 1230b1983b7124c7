import pyarrow as pa

from fleetmeter_warehouse.schema import TIME, Kind, column

KIND = Kind(
    "reject",
    pa.schema(
        [
            column("rejected_at", TIME, "When the line was set aside"),
            column("reason", pa.string(), "Why the line could not be used"),
            column("origin", pa.string(), "Where the line came from: a log and its position, or a file and its line"),
            column("fields", pa.string(), "The line's known fields as JSON, if it could be read. All else is dropped"),
        ]
    ),
    time_column="rejected_at",
)
