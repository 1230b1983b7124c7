"""Keeping the ledger's files few. Readers are not disturbed, because a replaced file stays for a day."""

import time
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.catalog_file import remove_abandoned_drafts
from fleetmeter_warehouse.kinds import all_kinds, call
from fleetmeter_warehouse.ledger import Change, Conflict, DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.schema import Kind
from fleetmeter_warehouse.summed import is_summed

# Compaction holds this many rows in memory, twice.
COMPACTED_ROWS_MAX = 400_000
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

    def work(self, *, urgent_only: bool = False) -> bool:
        """Commit a few seconds of compaction at most, and say whether any was due."""
        snapshot = self._ledger.snapshot()
        if self._idle_at and self._idle_at[0] is snapshot and time.monotonic() < self._idle_at[1]:
            return False
        if urgent_only and sum(not file.compacted for file in snapshot.files("call")) < URGENT_LOOSE_FILES:
            return False
        if compactions := _next_compactions(snapshot, now_ms=time.time_ns() // 10**6):
            self._compact(snapshot, compactions)
            return True
        self._idle_at = snapshot, time.monotonic() + 60
        self._remove_old_files_if_due()
        return False

    def _compact(self, snapshot: Snapshot, compactions: list[list[DataFile]]) -> None:
        change = Change(changes_rows=False)
        for files in compactions:
            kind = all_kinds()[files[0].kind]
            write = partial(rewrite_calls, snapshot.store) if kind is call.KIND else partial(snapshot.store.write, kind)
            change.added += write(_merged(snapshot, kind, files), compacted=True)
            for file in files:
                change.removed += snapshot.with_summaries(file) if kind is call.KIND else [file]
        # Other commits do no harm as long as they leave these files alone.
        while all(map((newest := self._ledger.snapshot()).holds, change.removed)):
            try:
                self._ledger.commit(newest, change)
                return
            except Conflict:
                continue
        # An erasure may be what has replaced the files, and these copies would keep the name for a day.
        snapshot.store.discard(file for file in change.added if not newest.holds(file))

    def _remove_old_files_if_due(self) -> None:
        # The time is kept on disk, so that neither a restart nor a short command lists all files again or never does.
        note = self._ledger.data_dir / ".swept"
        if note.exists() and 0 <= time.time() - note.stat().st_mtime < REMOVAL_INTERVAL_S:
            return
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
        self._ledger.remove_old_files()
        remove_abandoned_drafts(self._ledger.data_dir)


def _merged(snapshot: Snapshot, kind: Kind, files: list[DataFile]) -> pa.Table:
    rows = pa.concat_tables([snapshot.store.read(file) for file in files])
    rows = kind.condense(rows) if kind.condense else rows
    return rows.sort_by(kind.time_column) if kind.time_column else rows


def _next_compactions(snapshot: Snapshot, *, now_ms: int) -> list[list[DataFile]]:
    compactions: list[list[DataFile]] = []
    rows = 0
    for kind in all_kinds().values():
        if not (kind.is_summary or kind.is_derived):
            days = by_day(file for file in snapshot.files(kind.name) if not is_summed(snapshot, file)).values()
            for compaction in (compaction for files in days for compaction in compactions_due(files, now_ms=now_ms)):
                compactions.append(compaction)
                rows += sum(file.rows for file in compaction)
                if rows >= COMPACTED_ROWS_MAX // 2 or len(compactions) >= _COMPACTIONS_PER_COMMIT_MAX:
                    return compactions
    return compactions


def compactions_due(files: list[DataFile], *, now_ms: int) -> Iterator[list[DataFile]]:
    """Which of one day's files to merge, given oldest first.

    A compacted file joins a merge only if that at least doubles it, so each row is rewritten a handful of times. Once
    the day has gone quiet, all its small files merge.
    """
    loose = [file for file in files if not file.compacted]
    small = [file for file in files if file.compacted and file.rows < COMPACTED_ROWS_MAX // 2]
    quiet = now_ms - max(file.written_at_ms for file in files) >= QUIET_MS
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
