"""Sums of a busy past day, so that a month's report opens a file for each day and not for each few hours.

They are cut only at midnight, in UTC and in the billing zone. A file's name has a digest of its sources, and a report
that finds none with the right digest reads those sources, so storing one changes only the speed.
"""

from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fleetmeter_core.dimensions import tag_name
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.digests import repr_digest
from fleetmeter_warehouse.kinds.day_rollup import TAG_VALUE
from fleetmeter_warehouse.ledger import DataFile, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import day_bounds_us
from fleetmeter_warehouse.rollups import HISTOGRAMS, MEANS, USAGE
from fleetmeter_warehouse.summed import is_summed

# More would take the worker too long, and too much memory, at once.
RUN_CALLS_MAX = 2_000_000

_DIGEST_LENGTH = 16


class DayRollup(NamedTuple):
    # Its rows are in the order of these.
    keys: tuple[str, ...]
    measures: tuple[str, ...]

    @classmethod
    def by_tag(cls, dimension: str) -> DayRollup:
        return cls(("tenant", dimension), USAGE + MEANS + HISTOGRAMS)


# A tenant's own view of the fleet. It is made only where it has far fewer rows than there are calls.
BY_TENANT_AND_SERVER = DayRollup(("tenant", "node", "provider", "model"), USAGE + MEANS + HISTOGRAMS)
# The quickest to read first.
DAY_ROLLUPS = (
    DayRollup(("node", "provider", "model"), USAGE + MEANS + HISTOGRAMS),
    DayRollup(("tenant", "provider", "model", "outcome"), USAGE),
    DayRollup(("tenant", "job"), USAGE),
    DayRollup(("user", "tenant", "key_id"), USAGE),
    BY_TENANT_AND_SERVER,
)


def day_rollup_with(columns: Collection[str]) -> DayRollup | None:
    candidates = (*DAY_ROLLUPS, *map(DayRollup.by_tag, filter(tag_name, columns)))
    return next((one for one in candidates if {*one.keys, *one.measures}.issuperset(columns)), None)


def stored_names(columns: Iterable[str]) -> list[str]:
    return [TAG_VALUE.name if tag_name(name) else name for name in columns]


@dataclass(frozen=True)
class FileRun:
    """Compacted files of one UTC day, which are rolled up together."""

    files: tuple[DataFile, ...]
    zone: ZoneInfo

    @cached_property
    def span(self) -> tuple[int, int]:
        return self.files[0].first_us, max(file.last_us for file in self.files) + 1

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The times that its rollups' rows have: the day's start, and any midnight of the zone among its calls."""
        day, (since_us, until_us) = self.files[0].day, self.span
        midnights = (to_microseconds(datetime.combine(day + timedelta(step), time(), self.zone)) for step in (0, 1))
        first_us, last_us = day_bounds_us(day)
        return first_us, *(at_us for at_us in midnights if since_us < at_us < min(until_us, last_us))

    @cached_property
    def digest(self) -> str:
        return repr_digest((self.starts, [file.name for file in self.files]), _DIGEST_LENGTH)

    def note(self, rollup: DayRollup) -> str:
        """What a stored file of that rollup has in its name."""
        return self.digest + repr_digest(tuple(rollup), _DIGEST_LENGTH)


def file_runs(snapshot: Snapshot, days: Container[date]) -> Iterator[FileRun]:
    files = (file for file in snapshot.files("call") if file.day in days and file.compacted)
    for of_day in by_day(file for file in files if not is_summed(snapshot, file)).values():
        run, calls = list[DataFile](), 0
        for file in of_day:
            if run and calls + file.rows > RUN_CALLS_MAX:
                yield FileRun(tuple(run), snapshot.billing.zone)
                run, calls = [], 0
            run.append(file)
            calls += file.rows
        yield FileRun(tuple(run), snapshot.billing.zone)


def sources_digest(rollup: DataFile) -> str:
    return rollup.note[:_DIGEST_LENGTH]
