"""A minute of one model on one node."""

import numpy as np
import pyarrow as pa

from fleetmeter_warehouse.columns import MINUTE_US, duration_microseconds, group_rows, integers
from fleetmeter_warehouse.histogram import GROWTH, HISTOGRAM, histograms
from fleetmeter_warehouse.schema import TIME, Kind, column

FIGURES = ("queued_ms", "first_token_ms", "prompt_tps", "decode_tps")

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


def summarize(calls: pa.Table) -> pa.Table:
    minutes = integers(calls["ended_at"]) // MINUTE_US * MINUTE_US
    of_row, first_rows = group_rows(calls["provider"], calls["model"], calls["node"], minutes)
    count = len(first_rows)
    rows = {name: calls[name].take(first_rows) for name in ("node", "provider", "model")}
    rows["minute"] = minutes[first_rows]
    rows["calls"] = np.bincount(of_row, minlength=count)
    for name, values in (
        ("input_tokens", integers(calls["input_tokens"])),
        ("output_tokens", integers(calls["output_tokens"])),
        ("microseconds", duration_microseconds(calls)),
    ):
        rows[name] = np.zeros(count, np.int64)
        np.add.at(rows[name], of_row, values)
    for figure in (*FIGURES, "concurrency"):
        figures = calls[figure].to_numpy()
        measured = ~np.isnan(figures)
        figures, groups = figures[measured], of_row[measured]
        rows[f"{figure}_count"] = np.bincount(groups, minlength=count)
        rows[f"{figure}_sum"] = np.bincount(groups, figures, minlength=count)
        if figure in FIGURES:
            rows[f"{figure}_histogram"] = histograms(figures, groups, count)
    return pa.table(rows, schema=SCHEMA)


KIND = Kind("node_speed", SCHEMA, time_column="minute", summarize=summarize)
