"""Means and percentiles of the waits and speeds, each over the calls that measured it."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_warehouse.histogram import percentiles
from fleetmeter_warehouse.reports.buckets import Bucket
from fleetmeter_warehouse.reports.planner import in_order, totals
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.rollups import FIGURES

DEFAULT_BY = "node,provider,model"
PERCENTS = (50, 95, 99)

# The least value that a histogram tells from zero is 0.001.
_PERCENTILE_PLACES = 6


def speed(
    reader: Reader,
    selection: Selection,
    by: Sequence[str],
    bucket: Bucket | None = None,
    figures: Sequence[str] = FIGURES,
    percents: Sequence[int] = PERCENTS,
) -> pa.Table:
    parts = ("count", "sum", "histogram") if percents else ("count", "sum")
    measures = ["calls", "concurrency_count", "concurrency_sum"]
    measures += [f"{figure}_{part}" for figure in figures for part in parts]
    sums = totals(reader, selection, by, bucket, measures)
    reader.check_size(len(sums))
    columns = {name: sums[name] for name in sums.column_names if name == "calls" or name not in measures}
    columns["concurrency_mean"] = _mean(sums, "concurrency")
    for figure in figures:
        columns[f"{figure}_count"] = sums[f"{figure}_count"]
        columns[f"{figure}_mean"] = _mean(sums, figure)
        if percents:
            for percent, values in zip(percents, percentiles(sums[f"{figure}_histogram"], percents), strict=True):
                columns[f"{figure}_p{percent}"] = pc.round(values, _PERCENTILE_PLACES)
    return in_order(pa.table(columns), by, bucket)


def _mean(sums: pa.Table, figure: str) -> pa.ChunkedArray:
    count = sums[f"{figure}_count"]
    return pc.divide(sums[f"{figure}_sum"], pc.if_else(pc.greater(count, 0), count, None))
