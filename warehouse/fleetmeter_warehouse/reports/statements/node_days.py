"""Queries over the time that nodes cost money. No day bears on another, so each past day's rows are kept."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.fields import DURATION_MAX
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.catalog import views
from fleetmeter_warehouse.kinds import gpu_share
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileStore
from fleetmeter_warehouse.reports.ranges import TimeRange, time_sql
from fleetmeter_warehouse.reports.reader import THREADS, Reader, template
from fleetmeter_warehouse.sql import dimension_sql, literal, render, scan

_WHOLE_DAY_MIN = timedelta(hours=23)
_SHARE_COLUMNS = ("node", *gpu_share.PAYER, "outcome", "locality", "sent_at", "ended_at")


@dataclass(frozen=True)
class _Day:
    """The part of a billing day that is in the range and cost money, and the files whose calls may have run in it."""

    date: date
    since: datetime
    until: datetime
    files: tuple[DataFile, ...]


def rows_by_day(reader: Reader, query: str, period: TimeRange, labels: tuple[str, ...]) -> Iterator[pa.Table]:
    """The rows of this folder's QUERY.sql, in parts. Days that follow each other and are not kept take one query.

    With `labels`, the column `model` holds a JSON list: the model, and then the values in those dimensions.
    """
    snapshot, cache = reader.snapshot, reader.database.sums
    cost_ids = tuple(cost.id for cost in snapshot.controls(NodeCost))

    def key(day: _Day) -> Hashable:
        return query, day, cost_ids, labels

    kept = {day: cache.find(key(day)) for day in _days(reader, period)}
    for missing, run in groupby(kept, lambda day: kept[day] is None):
        if not missing:
            yield from map(kept.get, run)
            continue
        days = list(run)
        yield (rows := _fetch(reader, query, days, labels))
        # A part of a day is seldom asked for again, since most ranges move with the clock.
        for day in (day for day in days if day.until - day.since >= _WHOLE_DAY_MIN):
            cache.keep(key(day), day.files, rows.filter(pc.equal(rows["day"], day.date)))


def files_running_in(snapshot: Snapshot, period: TimeRange) -> list[DataFile]:
    """The files whose calls may have run in the range, which some that ended after it did."""
    if period.until is None:
        return snapshot.files("call", period.since)
    until_us = to_microseconds(period.until)
    return [
        file
        for file in snapshot.files("call", period.since, period.until + DURATION_MAX)
        if file.first_us < until_us or _began_us(snapshot.store, file, snapshot.summary(file, "gpu_share")) < until_us
    ]


def _days(reader: Reader, period: TimeRange) -> Iterator[_Day]:
    """As the view cuts them, so that the days of two queries never overlap."""
    snapshot = reader.snapshot
    if snapshot.controls(NodeCost):
        sql = render(template("statements/cost_days"), snapshot, **_span_parts(snapshot, period))
        for row in reader.fetch(sql).to_pylist():
            since, until = from_microseconds(row["from_us"]), from_microseconds(row["to_us"])
            yield _Day(row["day"], since, until, tuple(files_running_in(snapshot, TimeRange(since, until))))


def _span_parts(snapshot: Snapshot, period: TimeRange) -> dict[str, str]:
    since, until = (time_sql(end) if end else "NULL" for end in (period.since, period.until))
    return {"billing_zone": literal(snapshot.billing.timezone), "since": since, "until": until}


@lru_cache(maxsize=16_384)
def _began_us(store: FileStore, calls: DataFile, gpu_shares: DataFile | None) -> int:
    """No call in the file took a node's time before this."""
    file, column = (gpu_shares, "starts_at") if gpu_shares else (calls, "sent_at")
    first = pc.min(store.read(file, [column])[column]).as_py()
    return to_microseconds(first) if first else calls.first_us


def _fetch(reader: Reader, query: str, days: Sequence[_Day], labels: Sequence[str]) -> pa.Table:
    snapshot, source = reader.snapshot, template(f"statements/{query}")
    files = list(dict.fromkeys(file for day in days for file in day.files))
    summaries = [summary for file in files if (summary := snapshot.summary(file, "gpu_share"))]
    parts = {
        "call": scan(snapshot, "call", files),
        # The view would sweep all of the loose calls, which takes four times as long as summing them up here does.
        "loose_call": scan(snapshot, "call", []),
        "gpu_share": f"(FROM {scan(snapshot, 'gpu_share', summaries)} UNION ALL FROM loose_shares)",
        **_span_parts(snapshot, TimeRange(days[0].since, days[-1].until)),
    }
    if labels:
        # The summaries know no labels, so every call is swept.
        values = ", ".join(map(dimension_sql, ("model", *labels)))
        calls = f"(SELECT * REPLACE (CAST(to_json([{values}]) AS VARCHAR) AS model) FROM {parts['call']})"
        parts |= {"call": calls, "loose_call": calls, "gpu_share": scan(snapshot, "gpu_share", [])}
    sql = render(source, snapshot, gpu_cost=render(views()["gpu_cost"].template, snapshot, **parts), **parts)
    loose = [file for file in files if not file.compacted] if "{gpu_cost}" in source and not labels else []
    return reader.fetch(sql, loose_shares=_shares_of(reader, loose))


def _shares_of(reader: Reader, loose: Sequence[DataFile]) -> pa.Table:
    """The summaries that these files would have if each were compacted by itself."""

    def summary(file: DataFile) -> pa.Table:
        reader.check_not_stopped()
        return gpu_share.summarize(reader.snapshot.store.read(file, _SHARE_COLUMNS))

    with ThreadPoolExecutor(THREADS) as threads:
        return pa.concat_tables([gpu_share.SCHEMA.empty_table(), *threads.map(summary, loose)])
