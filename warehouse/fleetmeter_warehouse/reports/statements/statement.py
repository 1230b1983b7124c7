"""A month's statement: the ledger less all that was stated, for the month and the closed ones just before it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

from fleetmeter_core.currencies import minor_places
from fleetmeter_core.events.finance import ClosedMonth, Closing, Idle, Line
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, quoted
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.tally import digest
from fleetmeter_warehouse.reports.statements.terms import TermsBook
from fleetmeter_warehouse.reports.statements.unstated import unstated_lines

_MONTH = re.compile(r"2[0-8][0-9]{2}-(0[1-9]|1[0-2])")


@dataclass(frozen=True)
class Statement:
    # The event that closed the month, or the one that would close it now.
    closing: Closing
    closed: bool
    # The start and the end of each month that its lines are of.
    periods: Mapping[str, TimeRange]
    # How each of those months treats idle cost, unless the reader asks for the other way.
    idle_rules: Mapping[str, Idle]


def statement(reader: Reader, month: str) -> Statement:
    snapshot = reader.snapshot
    closings = closed_months(snapshot)
    closed = closings.get(parse_month(month))
    closing = snapshot.all_controls.closing(closed) if closed else _draft(reader, month)
    periods = {of: period_of(snapshot, of) for of in {line.month for line in closing.lines}}
    return Statement(closing, month in closings, periods, {of: closings.get(of, closing).idle for of in periods})


def terms_of(snapshot: Snapshot, month: str) -> TermsBook:
    """A closed month keeps its rule for local calls, also for its corrections."""
    rules = closed_months(snapshot).get(month) or snapshot.billing
    return TermsBook(snapshot, period_of(snapshot, month), rules.local_calls)


def parse_month(text: str) -> str:
    if not _MONTH.fullmatch(text):
        raise BadParameter("month", f"{quoted(text)} is not a month such as 2026-12.")
    return text


def closed_months(snapshot: Snapshot) -> dict[str, ClosedMonth]:
    return {closing.month: closing for closing in reversed(snapshot.controls(ClosedMonth))}


def period_of(snapshot: Snapshot, month: str) -> TimeRange:
    """A closed month keeps its ends and its neighbours meet them, so a change of zone loses and doubles no call."""
    closings, zone = closed_months(snapshot), snapshot.billing.zone

    def start_of(month: str) -> datetime:
        if month in closings:
            return closings[month].since
        if before := closings.get(month_after(month, -1)):
            return before.until
        return datetime.fromisoformat(f"{month}-01").replace(tzinfo=zone)

    return TimeRange(start_of(month).astimezone(UTC), start_of(month_after(month, 1)).astimezone(UTC), zone)


def month_after(month: str, step: int) -> str:
    return f"{datetime.fromisoformat(f'{month}-15') + timedelta(days=30 * step):%Y-%m}"


def _draft(reader: Reader, month: str) -> Closing:
    snapshot = reader.snapshot
    closings = snapshot.controls(ClosedMonth)
    lines: list[Line] = []
    digests, places = {}, minor_places(snapshot.billing.currency)
    for of in _months_to_state(snapshot, month):
        book = terms_of(snapshot, of)
        digests[of] = digest(snapshot, of, book)
        if digests[of] != next((closing.digests[of] for closing in reversed(closings) if of in closing.digests), None):
            # Its nodes go on costing money until the month is over.
            key = "unstated", of, digests[of], snapshot.all_controls.files, min(reader.now, book.until)
            lines += reader.database.recent(key, partial(unstated_lines, reader, of, book, places))
    period, taken = period_of(snapshot, month), {closing.id for closing in closings}
    assert period.since and period.until
    return Closing(
        # Two closings drawn up at once would state the same corrections. They get the same id, so only one is stored.
        id=next(name for number in count(1) if (name := f"closing-{number}") not in taken),
        month=month,
        since=period.since,
        until=period.until,
        lines=tuple(lines),
        digests=digests,
        gpu_rule="work",
        places=places,
        made_at=datetime.now(UTC),
        **snapshot.billing.decision,
    )


def _months_to_state(snapshot: Snapshot, month: str) -> Iterator[str]:
    closed = closed_months(snapshot)
    yield month
    while (month := month_after(month, -1)) in closed:
        yield month
