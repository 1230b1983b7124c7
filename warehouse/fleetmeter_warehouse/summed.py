"""Which parts of the ledger retention has summed up, and where they can still be cut in time."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from operator import attrgetter

from fleetmeter_core.events.finance import ClosedMonth
from fleetmeter_core.times import EPOCH
from fleetmeter_warehouse.ledger import DataFile, Snapshot


def summed_days(snapshot: Snapshot) -> set[date]:
    """They are days in UTC. Each has a file of the summed split, even if no call ran on a GPU."""
    return {file.day for file in snapshot.files("summed_split")}


def summed_until(snapshot: Snapshot) -> datetime:
    """The end of the last summed day, or a time before any call."""
    days = summed_days(snapshot)
    return datetime.combine(max(days) + timedelta(days=1), time(), UTC) if days else EPOCH


def is_summed(snapshot: Snapshot, calls: DataFile) -> bool:
    """Such a file is never merged or priced again. Its summaries hold speeds and jobs that its rows do not."""
    return snapshot.summary(calls, "dropped_call") is not None


def call_count(snapshot: Snapshot, since: datetime | None = None) -> int:
    """How many were stored, which retention does not change."""
    files = snapshot.files("call", since)
    if snapshot.files("dropped_call"):
        files = [snapshot.summary(file, "dropped_call") or file for file in files]
    return sum(map(attrgetter("rows"), files))


def midnights(snapshot: Snapshot, day: date) -> set[datetime]:
    """Those in and around a UTC day: its own, the billing zone's, and the ends of closed months. No sum spans one."""
    days = [day + timedelta(days=step) for step in (-1, 0, 1, 2)]
    found = {
        datetime.combine(one, time(), zone).astimezone(UTC) for one in days for zone in (UTC, snapshot.billing.zone)
    }
    return found | {end for closing in snapshot.controls(ClosedMonth) for end in (closing.since, closing.until)}


def first_within_sums(snapshot: Snapshot, times: Iterable[datetime | None]) -> datetime | None:
    """The first of the times that would cut through a summed day."""
    if days := summed_days(snapshot):
        for at in filter(None, times):
            if (day := at.astimezone(UTC).date()) in days and at not in midnights(snapshot, day):
                return at
    return None
