"""`since`, `until` and `tz`, as people type them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.times import time_zone

_AGO = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([smhdw])", re.ASCII)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
# In a URL an offset's plus sign becomes a space unless it is escaped.
_LOST_PLUS = re.compile(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d\Z)", re.ASCII)
_YEARS = range(1900, 3000)
_QUOTED_LENGTH_MAX = 60


class BadParameter(FleetmeterError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name


@dataclass(frozen=True)
class TimeRange:
    """From `since` up to, but not including, `until`. Both are in UTC, and None leaves that end open."""

    since: datetime | None = None
    until: datetime | None = None
    zone: ZoneInfo = ZoneInfo("UTC")  # noqa: RUF009

    def holds(self, time: datetime) -> bool:
        return (self.since is None or self.since <= time) and (self.until is None or time < self.until)

    def sql(self, column: str = "ended_at") -> str:
        """The condition that a column is in the range."""
        ends = ((">=", self.since), ("<", self.until))
        tests = [f"{column} {sign} {time_sql(end)}" for sign, end in ends if end]
        return f"({' AND '.join(tests) or 'true'})"


def time_sql(time: datetime) -> str:
    return f"TIMESTAMPTZ '{time.isoformat()}'"


def parse_range(since: str | None, until: str | None, tz: str, now: datetime | None = None) -> TimeRange:
    zone, now = parse_zone(tz), now or datetime.now(UTC)
    start = None if since is None else parse_time("since", since, zone, now)
    end = None if until is None else parse_time("until", until, zone, now)
    if start and end and start > end:
        raise BadParameter("since", f"{since} is after until, {until}.")
    return TimeRange(start, end, zone)


def parse_zone(tz: str) -> ZoneInfo:
    try:
        return time_zone(tz)
    except ValueError:
        raise BadParameter("tz", f"{quoted(tz)} is not a time zone. Use a name such as Europe/Budapest.") from None


def parse_time(name: str, text: str, zone: ZoneInfo, now: datetime) -> datetime:
    """A date, a time, or a span back from now, in UTC. A date or a time without an offset is in `zone`."""
    try:
        if text == "now":
            time = now
        elif ago := _AGO.fullmatch(text):
            time = now - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        else:
            time = datetime.fromisoformat(_LOST_PLUS.sub(r"\1+", text))
        if time.year in _YEARS:
            return time.replace(tzinfo=time.tzinfo or zone).astimezone(UTC)
    except OverflowError:
        pass
    except ValueError:
        expected = "a date (2026-12-01), a time (2026-12-01T10:00) or a span back from now (30m, 168h, 7d)"
        raise BadParameter(name, f"{quoted(text)} is not {expected}.") from None
    raise BadParameter(name, f"{quoted(text)} is not between the years {_YEARS.start} and {_YEARS.stop}.")


def quoted(text: str) -> str:
    """What the user typed, short and on one line."""
    return repr(text[:_QUOTED_LENGTH_MAX]) + "..." * (len(text) > _QUOTED_LENGTH_MAX)
