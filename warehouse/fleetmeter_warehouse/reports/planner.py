"""Sums of measures over any range, by any keys: each file's rollup, added up."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import pyarrow as pa

from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import integers
from fleetmeter_warehouse.ledger import DataFile
from fleetmeter_warehouse.reports.buckets import Bucket, bucket_starts
from fleetmeter_warehouse.reports.file_rollup import FileRollup, Shape, only
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.rollups import START, roll_up

# Rollups are added together whenever they come to this much more, which bounds a long range's memory.
_PENDING_BYTES_MAX = 32 * 2**20


def totals(
    reader: Reader, selection: Selection, by: Sequence[str], bucket: Bucket | None, measures: Sequence[str]
) -> pa.Table:
    """The measures for each bucket and set of keys, in no order. The buckets are in the column `bucket`."""
    filters = selection.filters
    # A summary's rollups are small enough to keep unfiltered, and then serve every tenant's page alike.
    shape = Shape(tuple(sorted({*by, *filters.columns})), tuple(measures), Filters())
    if not shape.summaries:
        shape, filters = Shape(tuple(by), tuple(measures), filters), Filters()

    def added(sums: list[pa.Table], pending: list[pa.Table]) -> pa.Table:
        rows = shape.joined(pending)
        rows = only(filters.passes(rows), rows).select([START, *by, *measures])
        rows = pa.concat_tables([*sums, rows]).combine_chunks()
        return roll_up(rows, integers(rows[START]), by, measures)

    sums, pending, room_bytes = list[pa.Table](), [], _PENDING_BYTES_MAX
    for part in _rollups(reader, selection.period, bucket, shape):
        pending.append(part)
        if (room_bytes := room_bytes - part.get_total_buffer_size()) < 0:
            sums, pending = [added(sums, pending)], []
            reader.check_memory(size_bytes := sums[0].get_total_buffer_size())
            room_bytes = _PENDING_BYTES_MAX + 3 * size_bytes
    return added(sums, pending).rename_columns({START: "bucket"}).drop_columns([] if bucket else ["bucket"])


def in_order(rows: pa.Table, by: Sequence[str], bucket: Bucket | None) -> pa.Table:
    keys = ["bucket", *by] if bucket else by
    return rows.sort_by([(key, "ascending") for key in keys]) if keys else rows


def _rollups(reader: Reader, period: TimeRange, bucket: Bucket | None, shape: Shape) -> Iterator[pa.Table]:
    files = reader.snapshot.files("call", period.since, period.until)
    starts = _starts(bucket, period, files) if bucket else [0]
    since_us = to_microseconds(period.since) if period.since else 0
    until_us = to_microseconds(period.until) if period.until else 2**63
    for file in files:
        reader.check_not_stopped()
        span = max(since_us, file.first_us), min(until_us, file.last_us + 1)
        if span[0] < span[1]:
            own_starts = tuple(starts[bisect_right(starts, span[0]) - 1 : bisect_left(starts, span[1])])
            yield from FileRollup(reader, file, shape, span, own_starts).parts()


def _starts(bucket: Bucket, period: TimeRange, files: list[DataFile]) -> list[int]:
    """An open end of the range is where the calls end."""
    now_us = to_microseconds(datetime.now(UTC))
    until = period.until or from_microseconds(max((file.last_us + 1 for file in files), default=now_us))
    since = period.since or (from_microseconds(files[0].first_us) if files else until)
    return bucket_starts(bucket, since, until, period.zone)
