"""Sums of measures over any range, by any keys: the rollups of days and of files, added up."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import chain, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import COST_CENTER
from fleetmeter_core.events.chargeback import CostCenter
from fleetmeter_core.history import record_at, timelines
from fleetmeter_core.times import EPOCH, from_microseconds, to_microseconds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.buckets import Bucket, bucket_starts
from fleetmeter_warehouse.reports.costliest import contenders, with_ranking
from fleetmeter_warehouse.reports.file_rollup import FileRollup, Shape, added_rollups, starts_within
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import THREADS, Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.reports.stored_rollup import StoredRollup, stored_rollups
from fleetmeter_warehouse.reports.whole_days import check_cuts, check_ends
from fleetmeter_warehouse.rollups import START

# Rollups are added together whenever they come to this much more, which bounds a long range's memory.
_PENDING_BYTES_MAX = 32 * 2**20
# How many rollups are being made while a report adds up the earlier ones.
_AHEAD = 4 * THREADS

type _Source = FileRollup | StoredRollup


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
    filters = selection.filters
    # A summary's rollups are small enough to keep unfiltered, and then serve every tenant's page alike.
    shape = Shape(tuple(sorted({*by, *filters.columns})), tuple(measures), Filters())
    if not shape.summaries:
        shape, filters = Shape(tuple(by), tuple(measures), filters), Filters()
    # Only jobs are so many, and so brief, that ranking them first saves work.
    top = top if "job" in by else None
    parts = _rollups(reader, _sources(reader.snapshot, selection.period, bucket, shape), ranked=bool(top))
    if filters.values:
        parts = (part.filter(filters.passes(part)) for part in parts)
    return _contending(reader, parts, top) if top else parts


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
    """If they are too many to hold, all are passed on to be added up."""
    held, size_bytes = [], 0
    for part in parts:
        held.append(part)
        if not reader.may_hold(size_bytes := size_bytes + part.get_total_buffer_size()):
            yield from chain(held, parts)
            return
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
            held = [added_rollups(held, keys, measures)]
            reader.check_memory(size_bytes := held[0].get_total_buffer_size())
            room_bytes = _PENDING_BYTES_MAX + 3 * size_bytes
    return added_rollups(held, keys, measures)


def _rollups(reader: Reader, sources: Sequence[_Source], *, ranked: bool) -> Iterator[pa.Table]:
    """Files never change, so the rollup of whole ones is kept for the next report. Others are made a few ahead."""
    cache, size_bytes = reader.database.sums, 0

    def make(source: _Source, *, keep: bool) -> pa.Table:
        reader.check_not_stopped()
        rollup = with_ranking(source.table()) if ranked else source.table()
        return cache.keep((ranked, source.key), [source.file], rollup) if keep else rollup

    with ThreadPoolExecutor(THREADS) as threads:
        coming: deque[pa.Table | Future[pa.Table]] = deque()
        for source in sources:
            kept = cache.find((ranked, source.key)) if source.whole else None
            # One large report must not push out all that the others keep, and its own beginning too.
            keep = source.whole and size_bytes < cache.bytes_max // 2
            coming.append(threads.submit(make, source, keep=keep) if kept is None else kept)
            while coming and (isinstance(coming[0], pa.Table) or len(coming) > _AHEAD):
                yield (rollup := _ready(coming.popleft()))
                size_bytes += rollup.get_total_buffer_size()
        yield from map(_ready, coming)


def _ready(rollup: pa.Table | Future[pa.Table]) -> pa.Table:
    return rollup.result() if isinstance(rollup, Future) else rollup


def _sources(snapshot: Snapshot, period: TimeRange, bucket: Bucket | None, shape: Shape) -> list[_Source]:
    """The day rollups that serve, and files of calls for the rest. The range's ends take longest, and come first."""
    files = snapshot.files("call", period.since, period.until)
    starts = _starts(bucket, period, files) if bucket else [0]
    check_cuts(snapshot, "bucket", (at for at in map(from_microseconds, starts[1:]) if period.holds(at)))
    span = (
        to_microseconds(period.since) if period.since else 0,
        to_microseconds(period.until) if period.until else 2**63,
    )
    sources: list[_Source] = []
    left = dict.fromkeys(files, span)
    for stored in stored_rollups(snapshot, files, shape, span, starts):
        sources.append(stored)
        left.update(dict.fromkeys(stored.run.files, stored.rest_of(span)))
    for file, (since_us, until_us) in left.items():
        own = max(since_us, file.first_us), min(until_us, file.last_us + 1)
        if own[0] < own[1]:
            sources.append(FileRollup(snapshot, file, shape, own, starts_within(starts, own)))
    return sorted(sources, key=lambda source: source.whole)


def _starts(bucket: Bucket, period: TimeRange, files: list[DataFile]) -> list[int]:
    """An open end of the range is where the calls end."""
    empty_us = to_microseconds(period.since or datetime.now(UTC))
    until = period.until or from_microseconds(max((file.last_us + 1 for file in files), default=empty_us))
    since = period.since or (from_microseconds(files[0].first_us) if files else until)
    return bucket_starts(bucket, since, until, period.zone)
