import pyarrow as pa

from fleetmeter_warehouse.schema import TIME, Kind, column

KIND = Kind(
    "cap",
    pa.schema(
        [
            column("credential", pa.string(), "The credential's label"),
            column("changed_at", TIME, "When the cap changed"),
            column("cap", pa.int64(), "How many calls the credential may have in flight from then on"),
            column("reason", pa.string(), "What changed it"),
            *((name, pa.int64()) for name in ("sequence", "clean_calls", "last_429_us", "last_failure_us")),
            *((name, pa.int64()) for name in ("cut_by_429_us", "cut_by_5xx_us")),
        ]
    ),
    time_column="changed_at",
)
