"""Sums of measures over any range, by any keys: each file's rollup, added up."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import groupby, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import COST_CENTER
from fleetmeter_core.events.chargeback import CostCenter
from fleetmeter_core.history import record_at, timelines
from fleetmeter_core.times import EPOCH, from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import integers
from fleetmeter_warehouse.ledger import DataFile
from fleetmeter_warehouse.reports.buckets import Bucket, bucket_starts
from fleetmeter_warehouse.reports.costliest import contenders, with_ranking
from fleetmeter_warehouse.reports.file_rollup import FileRollup, Shape, starts_within
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import THREADS, Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.reports.whole_days import check_cuts, check_ends
from fleetmeter_warehouse.rollups import START, roll_up, rollup_schema

# Rollups are added together whenever they come to this much more, which bounds a long range's memory.
_PENDING_BYTES_MAX = 32 * 2**20


def totals(
    reader: Reader,
    selection: Selection,
    by: Sequence[str],
    bucket: Bucket | None,
    measures: Sequence[str],
    top: int | None = None,
) -> pa.Table:
    """The measures for each bucket and set of keys, in no order. The buckets are in the column `bucket`.

    With `top`, groups that cannot be among so many costliest may be left out.
    """
    check_ends(reader.snapshot, selection.period)
    if COST_CENTER in {*by, *selection.filters.columns}:
        parts = _with_cost_centers(reader, selection, by, bucket, measures)
    else:
        parts = _passing_rollups(reader, selection, by, bucket, measures, top)
    rows = _added_as_they_come(reader, parts, by, measures)
    return rows.rename_columns({START: "bucket"}).drop_columns([] if bucket else ["bucket"])


def in_order(rows: pa.Table, by: Sequence[str], bucket: Bucket | None) -> pa.Table:
    keys = ["bucket", *by] if bucket else by
    return rows.sort_by([(key, "ascending") for key in keys]) if keys else rows


def _passing_rollups(
    reader: Reader,
    selection: Selection,
    by: Sequence[str],
    bucket: Bucket | None,
    measures: Sequence[str],
    top: int | None = None,
) -> Iterator[pa.Table]:
    filters, ranked_by = selection.filters, tuple(by) if top else ()
    # A summary's rollups are small enough to keep unfiltered, and then serve every tenant's page alike.
    shape = Shape(tuple(sorted({*by, *filters.columns})), tuple(measures), Filters(), ranked_by)
    if not shape.summaries:
        shape, filters = Shape(tuple(by), tuple(measures), filters, ranked_by), Filters()
    parts = _rollups(reader, selection.period, bucket, shape)
    if filters.values:
        parts = (part.filter(filters.passes(part)) for part in parts)
    return _contending(reader, parts, top) if top and by else parts


def _with_cost_centers(
    reader: Reader, selection: Selection, by: Sequence[str], bucket: Bucket | None, measures: Sequence[str]
) -> Iterator[pa.Table]:
    """The tenants' rollups, for each stretch of the range in which no tenant changes its cost centre."""
    period, histories = selection.period, timelines(reader.snapshot.controls(CostCenter))
    changes = {record.valid_from for history in histories.values() for record in history} - {EPOCH, period.since}
    own, others = (
        Filters(tuple(item for item in selection.filters.values if (item[0] == COST_CENTER) is wanted))
        for wanted in (True, False)
    )
    keys = list(dict.fromkeys("tenant" if key == COST_CENTER else key for key in (*by, "tenant")))
    tenants = pa.array([tenant for (tenant,) in histories], pa.string())
    for since, until in pairwise([period.since, *sorted(filter(period.holds, changes)), period.until]):
        records = (record_at(history, since or EPOCH) for history in histories.values())
        names = pa.array([record and record.cost_center for record in records], pa.string())
        stretch = Selection(TimeRange(since, until, period.zone), others)
        for part in _passing_rollups(reader, stretch, keys, bucket, measures):
            named = part.append_column(COST_CENTER, names.take(pc.index_in(part["tenant"], tenants)))
            yield named.filter(own.passes(named))


def _contending(reader: Reader, parts: Iterator[pa.Table], top: int) -> Iterator[pa.Table]:
    held, size_bytes = [], 0
    for part in parts:
        held.append(part)
        reader.check_memory(size_bytes := size_bytes + part.get_total_buffer_size())
    if held:
        rows = pa.concat_tables(held)
        yield rows.filter(contenders(rows, top))


def _added_as_they_come(
    reader: Reader, parts: Iterator[pa.Table], keys: Sequence[str], measures: Sequence[str]
) -> pa.Table:
    held, room_bytes = [], _PENDING_BYTES_MAX
    for part in parts:
        held.append(part)
        if (room_bytes := room_bytes - part.get_total_buffer_size()) < 0:
            held = [_added(held, keys, measures)]
            reader.check_memory(size_bytes := held[0].get_total_buffer_size())
            room_bytes = _PENDING_BYTES_MAX + 3 * size_bytes
    return _added(held, keys, measures)


def _added(rollups: list[pa.Table], keys: Sequence[str], measures: Sequence[str]) -> pa.Table:
    if not rollups:
        return rollup_schema(keys, measures).empty_table()
    rows = pa.concat_tables([rollup.select([START, *keys, *measures]) for rollup in rollups]).combine_chunks()
    return roll_up(rows, integers(rows[START]), keys, measures)


def _rollups(reader: Reader, period: TimeRange, bucket: Bucket | None, shape: Shape) -> Iterator[pa.Table]:
    """Files never change, so the rollup of whole ones is kept for the next report. Others are made a few ahead."""
    cache = reader.database.sums

    def make(run: list[FileRollup]) -> pa.Table:
        reader.check_not_stopped()
        rollup = _rollup_of(run, shape)
        return cache.keep(_key(run), [one.file for one in run], rollup) if run[0].whole else rollup

    with ThreadPoolExecutor(THREADS) as threads:
        coming: deque[pa.Table | Future[pa.Table]] = deque()
        for run in _runs(list(_file_rollups(reader, period, bucket, shape))):
            kept = cache.find(_key(run)) if run[0].whole else None
            coming.append(threads.submit(make, run) if kept is None else kept)
            if len(coming) > THREADS:
                yield _ready(coming.popleft())
        yield from map(_ready, coming)


def _key(run: list[FileRollup]) -> Hashable:
    return run[0].shape, *((one.file.name, one.starts) for one in run)


def _ready(rollup: pa.Table | Future[pa.Table]) -> pa.Table:
    return rollup.result() if isinstance(rollup, Future) else rollup


def _runs(rollups: list[FileRollup]) -> Iterator[list[FileRollup]]:
    """A day's compacted files together, and the rest singly. The range's first and last days differ each time."""
    for day, of_day in groupby(rollups, lambda one: one.file.day):
        inner = rollups[0].file.day < day < rollups[-1].file.day
        together = []
        for one in of_day:
            if inner and one.whole and one.file.compacted and one.shape.summaries:
                together.append(one)
            else:
                yield [one]
        if together:
            yield together


def _rollup_of(run: list[FileRollup], shape: Shape) -> pa.Table:
    parts = [part for one in run for part in one.parts()]
    rollup = parts[0] if len(parts) == 1 else _added(parts, shape.keys, shape.measures)
    return with_ranking(rollup, shape.ranked_by) if shape.ranked_by else rollup


def _file_rollups(reader: Reader, period: TimeRange, bucket: Bucket | None, shape: Shape) -> Iterator[FileRollup]:
    files = reader.snapshot.files("call", period.since, period.until)
    starts = _starts(bucket, period, files) if bucket else [0]
    check_cuts(reader.snapshot, "bucket", (at for at in map(from_microseconds, starts[1:]) if period.holds(at)))
    since_us = to_microseconds(period.since) if period.since else 0
    until_us = to_microseconds(period.until) if period.until else 2**63
    for file in files:
        span = max(since_us, file.first_us), min(until_us, file.last_us + 1)
        if span[0] < span[1]:
            yield FileRollup(
                reader.snapshot, file, shape, span, starts_within(starts, span), reader.database.rows_at_ends
            )


def _starts(bucket: Bucket, period: TimeRange, files: list[DataFile]) -> list[int]:
    """An open end of the range is where the calls end."""
    empty_us = to_microseconds(period.since or datetime.now(UTC))
    until = period.until or from_microseconds(max((file.last_us + 1 for file in files), default=empty_us))
    since = period.since or (from_microseconds(files[0].first_us) if files else until)
    return bucket_starts(bucket, since, until, period.zone)
