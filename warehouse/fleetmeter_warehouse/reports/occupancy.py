"""How many slots were in use over time. Unlike in `usage`, a call counts in every bucket that it ran through."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import integers
from fleetmeter_warehouse.reports.buckets import Bucket, bucket_starts
from fleetmeter_warehouse.reports.file_groups import added_up, file_groups
from fleetmeter_warehouse.reports.gpu_readings import REACH
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.rollups import HOUR_US
from fleetmeter_warehouse.schema import TIME
from fleetmeter_warehouse.sql import render

_SERVER = ("node", "provider", "model")


def occupancy(reader: Reader, selection: Selection, bucket: Bucket) -> pa.Table:
    """A row for each server and each whole bucket that the range touches. The present bucket ends now."""
    period, now = selection.period, datetime.now(UTC)
    if period.since is None:
        raise BadParameter("since", "it is needed, such as 24h.")
    starts = bucket_starts(bucket, period.since, period.until or now, period.zone)
    edges = np.array([*starts, _end_of(bucket, starts[-1], period)])
    # Every bucket is a whole number of cells. Unlike buckets, cells do not depend on the range, so they can be cached.
    cell_us = math.gcd(*edges.tolist(), HOUR_US)
    ended = TimeRange(from_microseconds(starts[0]), from_microseconds(int(edges[-1])) + REACH)
    cells = _cells(reader, selection.filters, ended, cell_us)
    places = np.searchsorted(edges, integers(cells["cell_us"]), side="right") - 1
    inside = pa.array((places >= 0) & (places < len(starts)))
    rows = added_up([cells.drop_columns("cell_us").append_column("place", pa.array(places)).filter(inside)], ["us"])
    places, busy_us = integers(rows["place"]), integers(rows["us"])
    lengths_us = np.diff(edges)
    elapsed_us = to_microseconds(now) - edges[:-1]
    lengths_us = np.where(elapsed_us > 0, np.minimum(lengths_us, elapsed_us), lengths_us)
    columns = {"bucket": pa.array(edges[places]).cast(TIME), **{name: rows[name] for name in _SERVER}}
    table = pa.table(columns | {"slots_in_use": pa.array(busy_us / lengths_us[places])})
    return table.sort_by([(name, "ascending") for name in columns])


def _end_of(bucket: Bucket, start_us: int, period: TimeRange) -> int:
    start = from_microseconds(start_us)
    longer_than_one = timedelta(days=32) if bucket in ("day", "month") else timedelta(hours=2)
    return bucket_starts(bucket, start, start + longer_than_one, period.zone)[1]


def _cells(reader: Reader, filters: Filters, ended: TimeRange, cell_us: int) -> pa.Table:
    passing, parameters = filters.sql(reader.snapshot)
    parameters |= {"cell_us": cell_us, "reach_us": REACH // timedelta(microseconds=1)}
    parts = []
    for group in file_groups(reader.snapshot, ended):
        sql = render(
            template("occupancy"), reader.snapshot, calls=group.calls, conditions=f"{group.in_range} AND {passing}"
        )
        parts.append(group.fetch(reader, sql, parameters))
    return pa.concat_tables(parts)
