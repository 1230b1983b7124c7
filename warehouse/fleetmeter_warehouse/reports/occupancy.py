"""How many slots were in use over time. Unlike in `usage`, a call counts in every bucket that it ran through."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fleetmeter_core.events.fields import DURATION_MAX
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import Integers, integers
from fleetmeter_warehouse.ledger.files import longest_call_us
from fleetmeter_warehouse.reports.buckets import Bucket, bucket_starts
from fleetmeter_warehouse.reports.file_groups import added_up, file_groups
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.rollups import HOUR_US
from fleetmeter_warehouse.schema import TIME
from fleetmeter_warehouse.sql import render

_SERVER = ("node", "provider", "model")
_NO_ROWS = pa.schema(dict.fromkeys(_SERVER, pa.string()) | {"edge_us": pa.int64(), "us": pa.int64()}).empty_table()


def occupancy(reader: Reader, selection: Selection, bucket: Bucket) -> pa.Table:
    """A row for each server and each whole bucket that the range touches. The present bucket ends now."""
    period, now = selection.period, datetime.now(UTC)
    if period.since is None:
        raise BadParameter("since", "it is needed, such as 24h.")
    starts = bucket_starts(bucket, period.since, period.until or now, period.zone)
    edges = np.array([*starts, _end_of(bucket, starts[-1], period)])
    # A bucket has all the time of the calls that ended in it. Each edge then hands back what ran before it.
    across = _run_before_edges(reader, selection.filters, edges)
    at, us = np.searchsorted(edges, integers(across["edge_us"])), integers(across["us"])
    parts = [*_of_ended_calls(reader, selection, bucket, edges), _placed(across, at - 1, us), _placed(across, at, -us)]
    rows = added_up(parts, ["us"])
    places = integers(rows["place"])
    rows = rows.filter((places >= 0) & (places < len(starts)) & (integers(rows["us"]) > 0))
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


def _placed(servers: pa.Table, places: Integers, us: Integers) -> pa.Table:
    return pa.table({name: servers[name] for name in _SERVER} | {"place": places, "us": us})


def _of_ended_calls(reader: Reader, selection: Selection, bucket: Bucket, edges: Integers) -> Iterator[pa.Table]:
    # The first bucket goes apart, since a range that is widened to whole buckets may have one more than the limit.
    for since, until in pairwise(map(from_microseconds, np.unique(edges[[0, 1, -1]]).tolist())):
        whole = Selection(TimeRange(since, until, selection.period.zone), selection.filters)
        sums = totals(reader, whole, _SERVER, bucket, ["microseconds"])
        yield _placed(sums, np.searchsorted(edges, integers(sums["bucket"])), integers(sums["microseconds"]))


def _run_before_edges(reader: Reader, filters: Filters, edges: Integers) -> pa.Table:
    """The rows of `occupancy.sql`. Only calls that ended soon after an edge are read."""
    snapshot, parts = reader.snapshot, [_NO_ROWS]
    passing, parameters = filters.sql(snapshot)
    # Every edge is on a grid of cells, which SQL can count through.
    parameters["cell_us"] = math.gcd(*edges.tolist(), HOUR_US)
    ended = TimeRange(from_microseconds(int(edges[0])), from_microseconds(int(edges[-1])) + DURATION_MAX)
    for group in (group for group in file_groups(snapshot, ended) if group.files):
        longest_us = max(longest_call_us(snapshot.store, file) for file in group.files)
        first_us, last_us = min(it.first_us for it in group.files), max(it.last_us for it in group.files)
        if near := edges[(edges > first_us - longest_us) & (edges <= last_us)].tolist():
            reach = TimeRange(from_microseconds(near[0]), from_microseconds(near[-1] + longest_us))
            sql = render(template("occupancy"), snapshot, calls=group.calls, conditions=f"{reach.sql()} AND {passing}")
            parts.append(group.fetch(reader, sql, parameters | {"first_us": near[0], "last_us": near[-1]}))
    rows = pa.concat_tables(parts)
    return rows.filter(np.isin(integers(rows["edge_us"]), edges))
