"""Replaces the calls of months that are closed and old with sums, a UTC day in each commit and the oldest first.

In that order, the split of GPU time of each day that a call ran on is kept before the call goes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime

import pyarrow as pa

from fleetmeter_core.events.finance import ClosedMonth
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_streams.forget import with_column
from fleetmeter_streams.maintenance import COMPACTED_ROWS_MAX
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_streams.sums import SummedDay
from fleetmeter_warehouse.columns import DAY_US, Flags, integers
from fleetmeter_warehouse.gpu.layout import Layout
from fleetmeter_warehouse.gpu.stored import Stretch, running_in
from fleetmeter_warehouse.kinds import gpu_split, reject, summed_split
from fleetmeter_warehouse.ledger import Change, Conflict, DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import new_name
from fleetmeter_warehouse.summed import is_summed, summed_days


class Retention:
    def __init__(self, ledger: Ledger, months: int) -> None:
        self._ledger, self._months = ledger, months
        # Files never change, so one that has nothing to drop is read once for each start of the old months.
        self._done: set[tuple[DataFile, int]] = set()

    def work(self) -> bool:
        """Sum up one day, and say whether any was due."""
        snapshot = self._ledger.snapshot()
        summed, calls = summed_days(snapshot), snapshot.files("call")
        detail = by_day(_detail(snapshot))
        for since_us, until_us in _old_spans(snapshot, self._months):
            for day_us in range(since_us, until_us, DAY_US):
                day = from_microseconds(day_us).date()
                due = [file for file in detail.get(day, []) if self._is_due(snapshot, file, since_us)]
                if due or (day not in summed and running_in(snapshot.store, calls, day_us, day_us + DAY_US)):
                    self._commit(snapshot, day, _summing_up(snapshot, day_us, due, since_us))
                    return True
        return False

    def _is_due(self, snapshot: Snapshot, file: DataFile, since_us: int) -> bool:
        if (file, since_us) in self._done:
            return False
        if file.kind == "call":
            is_due = bool(_began_since(snapshot.store.read(file, ["sent_at"]), since_us).any())
        else:
            is_due = file.kind != "reject" or snapshot.store.read(file, ["fields"])[0].null_count < file.rows
        if not is_due:
            self._done.add((file, since_us))
        return bool(is_due)

    def _commit(self, base: Snapshot, day: date, change: Change) -> None:
        """Other commits do no harm as long as they leave the day and the rules alone. Otherwise it is done again."""
        while _sources(newest := self._ledger.snapshot(), day) == _sources(base, day):
            split = [file for file in newest.files("gpu_split") if file.day == day]
            with suppress(Conflict):
                self._ledger.commit(newest, Change(change.added, [*change.removed, *split]))
                return
        base.store.discard(file for file in change.added if not newest.holds(file))


def _old_spans(snapshot: Snapshot, months: int) -> list[tuple[int, int]]:
    """The whole UTC days of each run of months that are closed and old."""
    today = datetime.now(UTC).astimezone(snapshot.billing.zone)
    year, month = divmod(today.year * 12 + today.month - 1 - months, 12)
    runs: list[list[int]] = []
    for closed in sorted(snapshot.controls(ClosedMonth), key=lambda closed: closed.since):
        if closed.month < f"{year:04}-{month + 1:02}":
            since_us, until_us = to_microseconds(closed.since), to_microseconds(closed.until)
            if runs and since_us <= runs[-1][1]:
                runs[-1][1] = until_us
            else:
                runs.append([since_us, until_us])
    return [(since_us + -since_us % DAY_US, until_us - until_us % DAY_US) for since_us, until_us in runs]


def _detail(snapshot: Snapshot) -> list[DataFile]:
    calls = [file for file in snapshot.files("call") if not is_summed(snapshot, file)]
    return [*calls, *snapshot.files("observation"), *snapshot.files("reject")]


def _sources(snapshot: Snapshot, day: date) -> object:
    files = {file for file in (*_detail(snapshot), *snapshot.files("summed_split")) if file.day == day}
    return files, snapshot.files("control")


def _began_since(calls: pa.Table, since_us: int) -> Flags:
    """A call that began before the old months stays, since the split of that earlier day is still made from it."""
    return integers(calls["sent_at"], null=since_us) >= since_us


def _summing_up(snapshot: Snapshot, day_us: int, due: Sequence[DataFile], since_us: int) -> Change:
    store, day = snapshot.store, from_microseconds(day_us).date()
    sums, change = SummedDay(snapshot, day), Change()
    if day not in summed_days(snapshot):
        parts = [summed_split.SCHEMA.empty_table(), *map(sums.sum_split, filter(len, _split_of(snapshot, day_us)))]
        shares = sums.sum_split(pa.concat_tables(parts)) if len(parts) > 2 else parts[-1]
        change.added.append(store.write_file(summed_split.KIND, day, new_name(compacted=True), shares))
    for files in _fitting_in_memory([file for file in due if file.kind == "call"]):
        calls = pa.concat_tables([store.read(file) for file in files])
        goes = _began_since(calls, since_us)
        change.added += sums.write_calls(calls.filter(goes))
        change.added += rewrite_calls(store, calls.filter(~goes).sort_by("ended_at"), compacted=True)
    for file in due:
        change.removed += snapshot.with_summaries(file)
        if file.kind == "reject":
            rows = with_column(store.read(file), "fields", pa.nulls(file.rows, pa.string()))
            change.added += store.write(reject.KIND, rows, compacted=file.compacted)
    return change


def _split_of(snapshot: Snapshot, day_us: int) -> Iterator[pa.Table]:
    """In parts. It is made even if no node has a cost yet, since it cannot be made later."""
    store, span = snapshot.store, (day_us, day_us + DAY_US)
    day = Stretch(store, *span, running_in(store, snapshot.files("call"), *span), Layout.of(snapshot).within(*span))
    stored = by_day(snapshot.files(gpu_split.KIND.name)).get(day.day, [])
    for stretch in [day] if day.is_small or day.file_among(stored) else day.hours():
        yield store.read(file) if (file := stretch.file_among(stored)) else stretch.table()


def _fitting_in_memory(files: Sequence[DataFile]) -> Iterator[list[DataFile]]:
    together: list[DataFile] = []
    for file in files:
        if together and sum(one.rows for one in (*together, file)) > COMPACTED_ROWS_MAX:
            yield together
            together = []
        together.append(file)
    if together:
        yield together
