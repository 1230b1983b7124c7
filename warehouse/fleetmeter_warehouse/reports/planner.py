"""Sums of measures over any range, by any keys, from as few rows as the ledger allows.

Each file of calls is rolled up alone, from its smallest summary that has the columns. Only the hours that a range's end
or a bucket's start cuts through, and files without such a summary, are read as calls. A file never changes, so its
rollup is kept for the next report that takes all of it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import Integers, integers
from fleetmeter_warehouse.kinds import summary_kinds
from fleetmeter_warehouse.ledger import DataFile
from fleetmeter_warehouse.reports.buckets import Bucket, bucket_starts
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.rollups import START, Summary, call_columns, roll_up, rollup_schema
from fleetmeter_warehouse.sql import scan

# Files' rollups are added together whenever they come to this much more, which bounds a long range's memory.
_PENDING_BYTES_MAX = 32 * 2**20

# From a time up to another, in microseconds.
Span = tuple[int, int]


@dataclass(frozen=True)
class _Shape:
    """What is wanted of each file."""

    keys: tuple[str, ...]
    measures: tuple[str, ...]
    filters: Filters

    @cached_property
    def summaries(self) -> list[Summary]:
        """Those that have its columns."""
        wanted = {*self.keys, *self.measures, *self.filters.columns}
        stored = (kind.summarize for kind in summary_kinds())
        return [one for one in stored if isinstance(one, Summary) and wanted <= {*one.keys, *one.measures}]


def totals(
    reader: Reader,
    selection: Selection,
    by: Sequence[str],
    bucket: Bucket | None,
    measures: Sequence[str],
    *,
    limit_rows: bool = True,
) -> pa.Table:
    """The measures for each bucket and set of keys, in no order. The buckets are in the column `bucket`."""
    period, filters = selection.period, selection.filters
    files = reader.snapshot.files("call", period.since, period.until)
    starts = _starts(bucket, period, files)
    shape = _Shape(tuple(by), tuple(measures), filters)
    # A summary's rollups are small enough to keep unfiltered, and then serve every tenant's page alike.
    unfiltered = _Shape(tuple(sorted({*by, *filters.columns})), shape.measures, Filters())
    if unfiltered.summaries:
        shape = unfiltered
    since_us = to_microseconds(period.since) if period.since else 0
    until_us = to_microseconds(period.until) if period.until else 2**62

    def add_up(parts: list[pa.Table]) -> pa.Table:
        rows = pa.concat_tables(parts or [rollup_schema(shape.keys, measures).empty_table()]).combine_chunks()
        rows = filters.apply(rows) if shape is unfiltered else rows
        return roll_up(rows, integers(rows[START]), shape.keys, measures)

    parts, size_bytes, due_bytes = [], 0, _PENDING_BYTES_MAX
    for file in files:
        reader.check_not_stopped()
        parts.append(_rollup_of(reader, file, (since_us, until_us), starts, shape))
        size_bytes += parts[-1].get_total_buffer_size()
        if size_bytes > due_bytes:
            parts = [add_up(parts)]
            size_bytes = parts[0].get_total_buffer_size()
            due_bytes = 4 * size_bytes + _PENDING_BYTES_MAX
            reader.check_memory(size_bytes)
    rows = add_up(parts)
    if len(shape.keys) > len(by):
        rows = roll_up(rows, integers(rows[START]), by, measures)
    if limit_rows:
        reader.check_size(len(rows))
    return rows.rename_columns({START: "bucket"}).select([*(["bucket"] if bucket else []), *by, *measures])


def in_order(rows: pa.Table, by: Sequence[str], bucket: Bucket | None) -> pa.Table:
    keys = ["bucket", *by] if bucket else by
    return rows.sort_by([(key, "ascending") for key in keys]) if keys else rows


def _starts(bucket: Bucket | None, period: TimeRange, files: list[DataFile]) -> list[int]:
    if bucket is None:
        return [0]
    now_us = to_microseconds(datetime.now(UTC))
    until = period.until or from_microseconds(max((file.last_us + 1 for file in files), default=now_us))
    since = period.since or (from_microseconds(files[0].first_us) if files else until)
    return bucket_starts(bucket, since, until, period.zone)


def _rollup_of(reader: Reader, file: DataFile, wanted: Span, starts: list[int], shape: _Shape) -> pa.Table:
    whole = file.first_us, file.last_us + 1
    span = max(wanted[0], whole[0]), min(wanted[1], whole[1])
    own_starts = tuple(starts[bisect_right(starts, span[0]) - 1 : bisect_left(starts, span[1])])
    make = partial(_make_rollup, reader, file, span, own_starts, shape)
    return reader.database.cache.get((file.name, own_starts, shape), make) if span == whole else make()


def _make_rollup(reader: Reader, file: DataFile, span: Span, starts: tuple[int, ...], shape: _Shape) -> pa.Table:
    cuts = [cut for cut in (span[0], *starts[1:], span[1]) if file.first_us < cut <= file.last_us]
    parts = []
    ragged = [span]
    if found := _best_summary(reader, file, cuts, shape):
        summary_file, grain_us = found
        cut_grains = _cut_grains(cuts, grain_us)
        ragged = _joined([(max(start, span[0]), min(start + grain_us, span[1])) for start in cut_grains])
        rows = reader.snapshot.store.read(summary_file, [START, *shape.keys, *shape.measures])
        # No cut lies within a grain that is kept, so any moment of the file's in it tells its bucket.
        times_us = np.maximum(grains_us := integers(rows[START]), file.first_us)
        kept = (times_us >= span[0]) & (times_us < span[1]) & ~np.isin(grains_us, cut_grains)
        parts.append(_into_buckets(rows if kept.all() else rows.filter(kept), times_us[kept], starts, shape))
    for part in ragged:
        calls = _calls(reader, file, part, shape)
        parts.append(_into_buckets(calls, integers(calls["ended_at"]), starts, shape))
    if len(parts) == 1:
        return parts[0]
    rows = pa.concat_tables(parts)
    return roll_up(rows, integers(rows[START]), shape.keys, shape.measures)


def _best_summary(reader: Reader, file: DataFile, cuts: list[int], shape: _Shape) -> tuple[DataFile, int] | None:
    """The file that leaves the least time to be read as calls, then the smallest, and its grain."""
    held = ((reader.snapshot.summary(file, summary.name), summary.grain_us) for summary in shape.summaries)
    return min(
        ((summary, grain_us) for summary, grain_us in held if summary),
        key=lambda found: (len(_cut_grains(cuts, found[1])) * found[1], found[0].rows),
        default=None,
    )


def _cut_grains(cuts: list[int], grain_us: int) -> list[int]:
    return sorted({cut - cut % grain_us for cut in cuts if cut % grain_us})


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _calls(reader: Reader, file: DataFile, span: Span, shape: _Shape) -> pa.Table:
    columns = ", ".join(sorted({"ended_at", *shape.keys, *call_columns(shape.measures)}))
    in_span = TimeRange(*map(from_microseconds, span)).sql()
    passes, parameters = shape.filters.sql()
    sql = f"SELECT {columns} FROM {scan(reader.snapshot, 'call', [file])} WHERE {in_span} AND {passes}"
    return reader.connection.sql(sql, params=parameters).to_arrow_table()


def _into_buckets(rows: pa.Table, times_us: Integers, starts: tuple[int, ...], shape: _Shape) -> pa.Table:
    starts_us = np.array(starts, np.int64)
    return roll_up(rows, starts_us[np.searchsorted(starts_us, times_us, "right") - 1], shape.keys, shape.measures)
