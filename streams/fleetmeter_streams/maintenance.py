"""Keeping the ledger's files few. Readers are not disturbed, because a replaced file stays for a day."""

import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from fleetmeter_streams.commit import commit_derived
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.catalog_file import remove_abandoned_drafts
from fleetmeter_warehouse.columns import integers, take_rows
from fleetmeter_warehouse.kinds import all_kinds, call
from fleetmeter_warehouse.ledger import DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.table import SWEPT_FILE
from fleetmeter_warehouse.schema import Kind
from fleetmeter_warehouse.summed import is_summed

# Compaction holds this many rows in memory, twice.
COMPACTED_ROWS_MAX = 400_000
# When a large day has gone quiet, its files of this many rows stay as they are, as a backlog wrote them.
FINAL_ROWS_MIN = 50_000
# A day's loose files are compacted when they are this many, hold this many rows, or have stopped coming for this long.
LOOSE_FILES_MAX = 32
LOOSE_ROWS_MAX = 20_000
QUIET_MS = 10 * 60_000
# Even a backlog gives way to compaction once the ledger has this many loose files.
URGENT_LOOSE_FILES = 256
REMOVAL_INTERVAL_S = 3_600

_FILES_PER_COMPACTION_MAX = 1_000
_COMPACTIONS_PER_COMMIT_MAX = 64


class Maintenance:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._idle_at: tuple[Snapshot, float] | None = None
        self._removal_due_at = 0.0
        # By kind, the files before the last day's, once none of them is left to merge.
        self._settled: dict[str, list[DataFile]] = {}

    def work(self, *, urgent_only: bool = False) -> bool:
        """Commit a few seconds of compaction at most, and say whether any was due."""
        snapshot = self._ledger.snapshot()
        if self._idle_at and self._idle_at[0] is snapshot and time.monotonic() < self._idle_at[1]:
            return False
        if urgent_only and sum(not file.compacted for file in snapshot.files("call")) < URGENT_LOOSE_FILES:
            return False
        if compactions := self._next_compactions(snapshot):
            self._compact(snapshot, compactions)
            return True
        self._idle_at = snapshot, time.monotonic() + 60
        self._remove_old_files_if_due()
        return False

    def _next_compactions(self, snapshot: Snapshot) -> list[list[DataFile]]:
        compactions: list[list[DataFile]] = []
        rows, now_ms = 0, time.time_ns() // 10**6
        for files in self._unsettled_days(snapshot):
            for compaction in compactions_due(files, now_ms=now_ms):
                compactions.append(compaction)
                rows += sum(file.rows for file in compaction)
                if rows >= COMPACTED_ROWS_MAX // 2 or len(compactions) >= _COMPACTIONS_PER_COMMIT_MAX:
                    return compactions
        return compactions

    def _unsettled_days(self, snapshot: Snapshot) -> Iterator[list[DataFile]]:
        """Each day's files of each kind. Years of days in which nothing has changed are not gone through again."""

        def days(files: list[DataFile]) -> Iterable[list[DataFile]]:
            return by_day(file for file in files if not is_summed(snapshot, file)).values()

        for kind in (kind.name for kind in all_kinds().values() if not (kind.is_summary or kind.is_derived)):
            earlier, latest = snapshot.earlier_and_latest(kind)
            if earlier != self._settled.get(kind):
                unsettled = [files for files in days(earlier) if any(compactions_due(files, now_ms=sys.maxsize))]
                if not unsettled:
                    self._settled[kind] = earlier
                yield from unsettled
            yield from days(latest)

    def _compact(self, snapshot: Snapshot, compactions: list[list[DataFile]]) -> None:
        added, merged = list[DataFile](), list[DataFile]()
        for files in compactions:
            kind = all_kinds()[files[0].kind]
            write = partial(rewrite_calls, snapshot.store) if kind is call.KIND else partial(snapshot.store.write, kind)
            added += write(_merged(snapshot, kind, files), compacted=True)
            for file in files:
                merged += snapshot.with_summaries(file) if kind is call.KIND else [file]
        # Other commits do no harm as long as they leave these files alone.
        commit_derived(self._ledger, snapshot, added, lambda newest: merged if all(map(newest.holds, merged)) else None)

    def _remove_old_files_if_due(self) -> None:
        if time.monotonic() < self._removal_due_at:
            return
        self._removal_due_at = time.monotonic() + REMOVAL_INTERVAL_S
        # The time is also kept with the ledger, so that each restart, command and worker does not list all files again.
        with self._ledger.storage.naming_failures():
            swept_at = self._ledger.storage.modified_at(SWEPT_FILE)
        if not swept_at or abs(time.time() - swept_at.timestamp()) >= REMOVAL_INTERVAL_S:
            self._ledger.remove_old_files()
        remove_abandoned_drafts(self._ledger.data_dir)


def _merged(snapshot: Snapshot, kind: Kind, files: list[DataFile]) -> pa.Table:
    rows = pa.concat_tables([snapshot.store.read(file) for file in files])
    rows = kind.condense(rows) if kind.condense else rows
    return take_rows(rows, integers(rows[kind.time_column]).argsort(kind="stable")) if kind.time_column else rows


def compactions_due(files: list[DataFile], *, now_ms: int) -> Iterator[list[DataFile]]:
    """Which of one day's files to merge, given oldest first.

    A compacted file joins a merge only if that at least doubles it, so each row is rewritten a handful of times. Once
    the day has gone quiet, all its small files merge.
    """
    loose = [file for file in files if not file.compacted]
    quiet = now_ms - max(file.written_at_ms for file in files) >= QUIET_MS
    is_large_day = sum(file.rows for file in files) > COMPACTED_ROWS_MAX // 2
    final_rows = FINAL_ROWS_MIN if quiet and is_large_day else COMPACTED_ROWS_MAX // 2
    small = [file for file in files if file.compacted and file.rows < final_rows]
    if not (quiet or len(loose) >= LOOSE_FILES_MAX or sum(file.rows for file in loose) >= LOOSE_ROWS_MAX):
        return
    compaction: list[DataFile] = []
    rows = 0
    for file in (*loose, *sorted(small, key=lambda file: file.rows)):
        if file.compacted and file.rows > rows and not quiet:
            break
        if compaction and (rows + file.rows > COMPACTED_ROWS_MAX or len(compaction) >= _FILES_PER_COMPACTION_MAX):
            yield from _if_worthwhile(compaction)
            compaction, rows = [], 0
        compaction.append(file)
        rows += file.rows
    yield from _if_worthwhile(compaction)


def _if_worthwhile(compaction: list[DataFile]) -> Iterator[list[DataFile]]:
    if len(compaction) > 1 or (compaction and not compaction[0].compacted):
        yield compaction
