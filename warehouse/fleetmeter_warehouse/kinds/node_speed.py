"""A minute of one model on one node. The stream's speed stage writes these rows with every file of calls."""

import pyarrow as pa

from fleetmeter_warehouse.columns import MINUTE_US
from fleetmeter_warehouse.histogram import GROWTH, HISTOGRAM
from fleetmeter_warehouse.rollups import FIGURES, Summary
from fleetmeter_warehouse.schema import TIME, Kind, column

SCHEMA = pa.schema(
    [
        column("minute", TIME, "The minute in which the calls ended"),
        column("node", pa.string(), "The node"),
        column("provider", pa.string(), "The model's provider"),
        column("model", pa.string(), "The model"),
        column("calls", pa.int64(), "How many calls ended"),
        column("input_tokens", pa.int64(), "Their prompt tokens"),
        column("output_tokens", pa.int64(), "Their reply tokens"),
        column("microseconds", pa.int64(), "Their time from send to end"),
        *(
            field
            for figure in (*FIGURES, "concurrency")
            for field in (
                column(f"{figure}_count", pa.int64(), f"How many of the calls measured {figure}"),
                column(f"{figure}_sum", pa.float64(), f"The sum of {figure}. Divide by the count for the mean"),
            )
        ),
        *(
            column(
                f"{figure}_histogram",
                HISTOGRAM,
                f"Calls by {figure}, which is about {GROWTH}^(bucket - 0.5). Add up the entries of a bucket",
            )
            for figure in FIGURES
        ),
    ]
)


ROLLUP = Summary("node_speed", MINUTE_US, tuple(SCHEMA.names[1:4]), tuple(SCHEMA.names[4:]), start_column="minute")
KIND = Kind(ROLLUP.name, SCHEMA, "minute", is_summary=True, dictionary_columns=tuple(SCHEMA.names[:4]))
