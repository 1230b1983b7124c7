"""The split as the ledger holds it: which of its files are still true, and the hours that are left to work out.

A file covers a UTC day or one hour. Its name has a digest of all that it was made from, so a late call, a compaction or
a new record makes it stale without any writer having to know.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property

import pyarrow as pa

from fleetmeter_core.events.fields import DURATION_MAX
from fleetmeter_core.times import MICROSECOND, from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import DAY_US, integers
from fleetmeter_warehouse.digests import repr_digest
from fleetmeter_warehouse.gpu.hour import CALL_COLUMNS, split_hours
from fleetmeter_warehouse.gpu.layout import END_OF_TIME_US, Cut, Layout, cost_periods, overlaps
from fleetmeter_warehouse.gpu.split import QUARTER_US
from fleetmeter_warehouse.kinds import gpu_split
from fleetmeter_warehouse.ledger import DataFile, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import FileStore, longest_call_us, new_name
from fleetmeter_warehouse.rollups import HOUR_US
from fleetmeter_warehouse.summed import summed_days

# Raise this when the same calls get other shares, so that the stored ones are made again.
RULE_VERSION = 1
# A day with more calls than this is worked on hour by hour, to bound the memory.
DAY_ROWS_MAX = 400_000


@dataclass(frozen=True, eq=False)
class Stretch:
    """Whole UTC hours of one day, with the files whose calls may have run in them."""

    store: FileStore
    from_us: int
    to_us: int
    files: Sequence[DataFile]
    layout: Layout

    @property
    def day(self) -> date:
        return from_microseconds(self.from_us).date()

    @cached_property
    def is_small(self) -> bool:
        return sum(file.rows for file in self.files if file.day == self.day) <= DAY_ROWS_MAX

    @cached_property
    def digest(self) -> str:
        sources = RULE_VERSION, gpu_split.SCHEMA.names, self.from_us, self.to_us, self.layout
        return repr_digest((sources, sorted(file.name for file in self.files)))

    def part(self, from_us: int, to_us: int) -> Stretch:
        files = running_in(self.store, self.files, from_us, to_us)
        return Stretch(self.store, from_us, to_us, files, self.layout.within(from_us, to_us))

    def hours(self) -> list[Stretch]:
        parts = (self.part(at_us, at_us + HOUR_US) for at_us in range(self.from_us, self.to_us, HOUR_US))
        return [hour for hour in parts if hour.files]

    def file_among(self, stored: Sequence[DataFile]) -> DataFile | None:
        return next((file for file in stored if file.note == self.digest), None)

    def rows(self, hours_us: Sequence[int] | None = None, cuts: Sequence[Cut] = ()) -> Iterator[pa.Table]:
        """The split of all its hours, or of some."""
        parts = []
        for file in self.files:
            reach_us = longest_call_us(self.store, file)
            with self.store.open(file) as reader:
                parts += [
                    reader.read(CALL_COLUMNS, number)
                    for number, first_us, last_us in reader.time_spans()
                    if last_us > self.from_us and first_us - reach_us < self.to_us
                ]
        if parts:
            calls = pa.concat_tables(self._around_runs(part) for part in parts)
            layout = self.layout._replace(cuts=(*self.layout.cuts, *cuts))
            yield from split_hours(calls, hours_us or range(self.from_us, self.to_us, HOUR_US), layout)

    def table(self) -> pa.Table:
        return pa.concat_tables([gpu_split.SCHEMA.empty_table(), *self.rows()])

    def write(self) -> DataFile:
        return self.store.write_file(gpu_split.KIND, self.day, new_name(compacted=True, note=self.digest), self.table())

    def _around_runs(self, calls: pa.Table) -> pa.Table:
        """From the first row that may have run in it to the last. Unlike a filter, this copies nothing."""
        sent_us = integers(calls["sent_at"], null=END_OF_TIME_US)
        [rows] = ((sent_us < self.to_us) & (integers(calls["ended_at"]) > self.from_us)).nonzero()
        return calls[rows[0] : rows[-1] + 1] if len(rows) else calls[:0]


def costed_days(snapshot: Snapshot, from_us: int = 0, to_us: int = END_OF_TIME_US) -> Iterator[Stretch]:
    """Each UTC day of the range on which some node has a cost and some call may have run.

    Days that retention has summed up are left out, since their split is final.
    """
    if not (costed := cost_periods(snapshot)):
        return
    layout, store, from_us = Layout.of(snapshot), snapshot.store, max(from_us, min(costed)[0])
    from_us, to_us = from_us // DAY_US * DAY_US, -(-to_us // DAY_US) * DAY_US
    days: dict[int, list[DataFile]] = {}
    for file in running_in(store, snapshot.files("call"), from_us, to_us):
        began_us = max(file.first_us - longest_call_us(store, file), from_us)
        for day_us in range(began_us // DAY_US * DAY_US, min(file.last_us, to_us), DAY_US):
            days.setdefault(day_us, []).append(file)
    summed = summed_days(snapshot)
    for day_us, files in sorted(days.items()):
        if overlaps(costed, day_us, day_us + DAY_US) and from_microseconds(day_us).date() not in summed:
            yield Stretch(store, day_us, day_us + DAY_US, files, layout.within(day_us, day_us + DAY_US))


def running_in(store: FileStore, files: Sequence[DataFile], from_us: int, to_us: int) -> list[DataFile]:
    """The files whose calls may have run in the range, which some that ended after it did."""
    latest_us = to_us + DURATION_MAX // MICROSECOND
    return [
        file
        for file in files
        if file.last_us >= from_us
        and file.first_us < latest_us
        and (file.first_us < to_us or file.first_us - longest_call_us(store, file) < to_us)
    ]


def whole_hours_us(since: datetime, until: datetime) -> tuple[int, int]:
    """The whole UTC hours of a range, since an hour's calls are split together."""
    from_us, to_us = to_microseconds(since), to_microseconds(until)
    return from_us - from_us % HOUR_US, to_us + -to_us % HOUR_US


class Split:
    """The rows of a range: those in `files`, except for `skipped_hours_us`, and those that this gives as Arrow.

    It works the latter out each time that they are read, and never before.
    """

    def __init__(self, snapshot: Snapshot, from_us: int = 0, to_us: int = END_OF_TIME_US) -> None:
        self.files: list[DataFile] = []
        self.skipped_hours_us: list[int] = []
        self._missing: list[tuple[Stretch, list[int]]] = []
        self._cuts = [Cut(at_us) for at_us in (from_us, to_us) if at_us % QUARTER_US]
        stored = by_day(snapshot.files("gpu_split"))
        for day in costed_days(snapshot, from_us, to_us):
            # The range's ends are known to no file, and matter only if a call runs across them.
            ends_us = (cut.at_us for cut in self._cuts if day.from_us < cut.at_us < day.to_us)
            cut_hours_us = {at_us - at_us % HOUR_US for at_us in ends_us if day.part(at_us, at_us).files}
            missing = []
            if file := day.file_among(stored.get(day.day, [])):
                self.files.append(file)
                self.skipped_hours_us += cut_hours_us
                missing = sorted(cut_hours_us)
            else:
                for hour in (hour for hour in day.hours() if from_us < hour.to_us and hour.from_us < to_us):
                    if hour.from_us not in cut_hours_us and (file := hour.file_among(stored.get(day.day, []))):
                        self.files.append(file)
                    else:
                        missing.append(hour.from_us)
            for hours_us in [missing] if missing and day.is_small else [[hour_us] for hour_us in missing]:
                self._missing.append((day.part(hours_us[0], hours_us[-1] + HOUR_US), hours_us))

    @property
    def is_stored(self) -> bool:
        return not self._missing

    def __arrow_c_schema__(self) -> object:
        return gpu_split.SCHEMA.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        tables = (rows for stretch, hours_us in self._missing for rows in stretch.rows(hours_us, self._cuts))
        batches = (batch for rows in tables for batch in rows.to_batches())
        return pa.RecordBatchReader.from_batches(gpu_split.SCHEMA, batches).__arrow_c_stream__(requested_schema)
