"""Keeps the stored split of GPU time up with the calls. Plain DuckDB needs it, and it makes reports quick."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import NamedTuple

from fleetmeter_core.times import from_microseconds
from fleetmeter_streams.commit import commit_derived
from fleetmeter_streams.forget import is_erasing
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.gpu.stored import DAY_ROWS_MAX, Stretch, costed_days, running_in
from fleetmeter_warehouse.ledger import DataFile, Ledger, Snapshot, by_day

# A replaced file stays on disk for a day, so a split that keeps going stale is not written more often than this.
REFRESH_INTERVAL_MS = 60_000
_STRETCHES_AT_ONCE = 2


class _Refresh(NamedTuple):
    day: date
    kept: list[DataFile]
    missing: list[Stretch]


class SplitKeeper:
    """A worker's. It goes through the years before yesterday only when something in them may have changed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # What the earlier days were made from, the last time that none of them was due.
        self._settled: object = None

    def work(self) -> bool:
        snapshot, from_us = self._ledger.snapshot(), (time.time_ns() // 1000 // DAY_US - 1) * DAY_US
        calls = running_in(snapshot.store, snapshot.files("call"), 0, from_us)
        first_day = from_microseconds(from_us).date()
        sources = snapshot.all_controls, calls, [file for file in snapshot.files("gpu_split") if file.day < first_day]
        if sources != self._settled:
            if any(refresh.day < first_day for refresh in _due(snapshot, True, 0)):
                return refresh_split(self._ledger)
            self._settled = sources
        return refresh_split(self._ledger, from_us=from_us)


def refresh_split(ledger: Ledger, *, at_once: bool = False, from_us: int = 0) -> bool:
    """Commit the split of a few days, and say whether any was due. Each day changes whole, or not at all."""
    due: list[_Refresh] = []
    rows = 0
    if is_erasing(snapshot := ledger.snapshot()):
        return False
    for refresh in _due(snapshot, at_once, from_us):
        due.append(refresh)
        rows += sum(file.rows for file in {file for stretch in refresh.missing for file in stretch.files})
        # With an odd stretch at the end, a thread would stand idle.
        if rows >= 2 * DAY_ROWS_MAX and (len(due) % _STRETCHES_AT_ONCE == 0 or len(refresh.missing) > 1):
            break
    if not due:
        return False
    with ThreadPoolExecutor(_STRETCHES_AT_ONCE) as threads:
        added = list(threads.map(Stretch.write, (stretch for refresh in due for stretch in refresh.missing)))
    days, kept = {refresh.day for refresh in due}, {file.name: file for refresh in due for file in refresh.kept}

    def replaced_in(newest: Snapshot) -> list[DataFile] | None:
        if not all(map(newest.holds, kept.values())):
            return None
        return [file for file in newest.files("gpu_split") if file.day in days and file.name not in kept]

    commit_derived(ledger, snapshot, added, replaced_in, changes_rows=True)
    return True


def _due(snapshot: Snapshot, at_once: bool, from_us: int) -> Iterator[_Refresh]:
    now_ms, first_day = time.time_ns() // 10**6, from_microseconds(from_us).date()
    stored = by_day(file for file in snapshot.files("gpu_split") if file.day >= first_day)
    for day in costed_days(snapshot, from_us):
        files = stored.pop(day.day, [])
        if at_once or not any(0 <= now_ms - file.written_at_ms < REFRESH_INTERVAL_MS for file in files):
            refresh = _refresh_of(day, files, is_over=day.to_us <= now_ms * 1000)
            if refresh.missing or len(refresh.kept) < len(files):
                yield refresh
    yield from (_Refresh(day, [], []) for day in stored)


def _refresh_of(day: Stretch, files: Sequence[DataFile], *, is_over: bool) -> _Refresh:
    """While calls still come, only the newest hour's file is written again."""
    found = {part: part.file_among(files) for part in ([day] if is_over and day.is_small else day.hours())}
    return _Refresh(day.day, list(filter(None, found.values())), [part for part, file in found.items() if not file])
