"""Time zones, and times as whole microseconds since 1970, which is how the ledger stores them."""

from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.resources import files as package_files
from zoneinfo import ZoneInfo

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def to_microseconds(time: datetime) -> int:
    return (time - EPOCH) // MICROSECOND


def from_microseconds(microseconds: int) -> datetime:
    return EPOCH + microseconds * MICROSECOND


@cache
def time_zone(name: str) -> ZoneInfo:
    """From the tzdata package. The system's rules may be older than DuckDB's, and then a day would have two starts."""
    package = package_files("tzdata")
    if name not in (package / "zones").read_text("ascii").split():
        raise ValueError(f"{name!r} is not a time zone; use a name such as UTC or Europe/Budapest")
    with (package / "zoneinfo" / name).open("rb") as rules:
        return ZoneInfo.from_file(rules, name)
