"""Keeps the day rollups up with the calls."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import TTLCache

from fleetmeter_core.dimensions import TAG_PREFIX
from fleetmeter_core.times import from_microseconds
from fleetmeter_streams.commit import commit, commit_derived
from fleetmeter_streams.forget import is_erasing
from fleetmeter_warehouse.day_rollups import (
    BY_TENANT_AND_SERVER,
    DAY_ROLLUPS,
    DayRollup,
    FileRun,
    file_runs,
    sources_digest,
    stored_names,
)
from fleetmeter_warehouse.kinds.day_rollup import KIND
from fleetmeter_warehouse.ledger import Change, DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import new_name
from fleetmeter_warehouse.rollups import USAGE
lazy from fleetmeter_warehouse.reports.file_rollup import FileRollup, Shape, added_rollups
lazy from fleetmeter_warehouse.reports.selection import Filters

# A day with fewer calls is read quickly enough as it is.
DAY_CALLS_MIN = 100_000
# A file that was written this lately may soon be merged with others.
SETTLED_MS = 15 * 60_000
TAGS_MAX = 4
# A tag with fewer calls than this for each value, such as a request's id, would have nearly as many rows as they.
CALLS_PER_TAG_VALUE_MIN = 16
# Likewise for each tenant's calls to a server. In so many row groups, a report on one tenant reads only its own.
CALLS_PER_TENANT_AND_SERVER_MIN = 16
_TENANT_ROW_GROUPS = 32

log = logging.getLogger(__name__)
# The digests of runs that are not tried again for an hour.
_failed: TTLCache[str, None] = TTLCache(10_000, 3_600)


def refresh_day_rollups(ledger: Ledger) -> bool:
    """Drop the stale ones, or else commit those of one run of files, the newest first. Say whether any was due."""
    if drop_stale_rollups(ledger):
        return True
    if is_erasing(snapshot := ledger.snapshot()) or not (due := runs_due(snapshot, now_ms=time.time_ns() // 10**6)):
        return False
    try:
        added = write_rollups(snapshot, due[-1])
    except (OSError, pa.ArrowException) as error:
        # A damaged file of long ago must not keep the worker from new calls.
        log.warning("Reports on %s will be slower until it can be rolled up: %s", due[-1].files[0].day, error)
        _failed[due[-1].digest] = None
        return True

    def replaced_in(newest: Snapshot) -> list[DataFile] | None:
        return None if due[-1].digest in map(sources_digest, newest.files(KIND.name)) else []

    commit_derived(ledger, snapshot, added, replaced_in)
    return True


def drop_stale_rollups(ledger: Ledger) -> bool:
    while stored := (snapshot := ledger.snapshot()).files(KIND.name):
        digests = {run.digest for run in file_runs(snapshot, by_day(stored))}
        if not (stale := [file for file in stored if sources_digest(file) not in digests]):
            break
        if commit(ledger, snapshot, Change(removed=stale, changes_rows=False)):
            return True
    return False


def runs_due(snapshot: Snapshot, *, now_ms: int) -> list[FileRun]:
    calls = Counter[date]()
    for file in snapshot.files("call"):
        calls[file.day] += file.rows
    today, done = from_microseconds(now_ms * 1000).date(), set(map(sources_digest, snapshot.files(KIND.name)))
    return [
        run
        for run in file_runs(snapshot, {day for day, count in calls.items() if count >= DAY_CALLS_MIN and day < today})
        if run.digest not in done
        and run.digest not in _failed
        and all(now_ms - file.written_at_ms >= SETTLED_MS for file in run.files)
    ]


def write_rollups(snapshot: Snapshot, run: FileRun) -> list[DataFile]:
    def write(rollup: DayRollup) -> DataFile:
        shape = Shape(*rollup, Filters())
        of_files = (FileRollup(snapshot, file, shape, run.span, run.starts) for file in run.files)
        rows = added_rollups([one.table() for one in of_files], *rollup)
        # In this order, a user's rows lie in one row group, and hash more quickly.
        rows = rows.sort_by([(pc.field(name), "ascending") for name in rollup.keys])
        columns = dict(zip(stored_names(rows.column_names), rows.columns, strict=True))
        rows = pa.table({field.name: columns.get(field.name, pa.nulls(len(rows), field.type)) for field in KIND.schema})
        rows_per_group = -(-len(rows) // _TENANT_ROW_GROUPS) if rollup is BY_TENANT_AND_SERVER else 0
        name = new_name(compacted=True, note=run.note(rollup))
        return snapshot.store.write_file(KIND, run.files[0].day, name, rows, rows_per_group)

    fixed = (one for one in DAY_ROLLUPS if one is not BY_TENANT_AND_SERVER or _tenants_use_few_servers(snapshot, run))
    return list(map(write, (*fixed, *map(DayRollup.by_tag, _commonest_tags(snapshot, run)))))


def _tenants_use_few_servers(snapshot: Snapshot, run: FileRun) -> bool:
    rows = sum((snapshot.summary(file, "usage_by_day") or file).rows for file in run.files)
    return rows * CALLS_PER_TENANT_AND_SERVER_MIN <= sum(file.rows for file in run.files)


def _commonest_tags(snapshot: Snapshot, run: FileRun) -> list[str]:
    """They are judged by the first calls of each file."""
    parts = []
    for file in run.files:
        with snapshot.store.open(file) as reader:
            parts += reader.read(["tags"], row_group=0)["tags"].chunks
    calls, values = Counter[str](), Counter[str]()
    for tags in parts:
        entries = pa.table({"name": tags.keys, "value": tags.items})
        for tag in entries.group_by("name").aggregate([("value", "count"), ("value", "count_distinct")]).to_pylist():
            calls[tag["name"]] += tag["value_count"]
            values[tag["name"]] += tag["value_count_distinct"]
    few = [name for name, _ in calls.most_common() if values[name] * CALLS_PER_TAG_VALUE_MIN <= sum(map(len, parts))]
    return [TAG_PREFIX + name for name in few[:TAGS_MAX]]


def wrong_day_rollups(snapshot: Snapshot, since: datetime | None) -> Iterator[str]:
    """Each must add up to what its files' own summaries do. A stale one is no fault, since no report uses it."""

    def total(files: list[DataFile]) -> list[object]:
        rows = pa.concat_tables(snapshot.store.read(file, USAGE) for file in files)
        return [pc.sum(column).as_py() for column in rows.columns]

    runs = {run.digest: run for run in file_runs(snapshot, by_day(snapshot.files(KIND.name, since)))}
    due: dict[FileRun, list[object]] = {}
    for file in snapshot.files(KIND.name, since):
        if run := runs.get(sources_digest(file)):
            summaries = [snapshot.summary(calls, "usage_by_tenant") for calls in run.files]
            with suppress(OSError, pa.ArrowException):
                due[run] = due.get(run) or total(list(filter(None, summaries)))
                if total([file]) == due[run]:
                    continue
            yield f"{file.path} cannot be read, or does not add up to its calls. `fleetmeter rebuild` mends this."
