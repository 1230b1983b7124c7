"""Minutes, hours, days and months, as a zone's clocks have them."""

from datetime import UTC, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.reports.ranges import BadParameter

Bucket = Literal["minute", "hour", "day", "month"]

BUCKETS_MAX = 10_080

_USUAL_LENGTHS = {
    "minute": timedelta(minutes=1),
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
    "month": timedelta(days=30),
}


def bucket_starts(bucket: Bucket, since: datetime, until: datetime, zone: ZoneInfo) -> list[int]:
    """In microseconds, from the bucket that holds `since`. Each bucket ends where the next starts, so none overlap."""
    if (count := (until - since) // _USUAL_LENGTHS[bucket]) > BUCKETS_MAX:
        raise BadParameter(
            "bucket",
            f"the range holds {count:,} {bucket}s, and the limit is {BUCKETS_MAX:,}. "
            "Shorten it, or take a longer bucket.",
        )
    starts = [_start(bucket, since.astimezone(zone))]
    while (start := _next_start(bucket, starts[-1], zone)) < until:
        starts.append(start)
    return list(map(to_microseconds, starts))


def _start(bucket: Bucket, local: datetime) -> datetime:
    if bucket in ("day", "month"):
        day = local.date() if bucket == "day" else local.date().replace(day=1)
        return datetime.combine(day, time(), local.tzinfo).astimezone(UTC)
    minute = local.astimezone(UTC).replace(second=0, microsecond=0)
    return minute - timedelta(minutes=local.minute if bucket == "hour" else 0)


def _next_start(bucket: Bucket, start: datetime, zone: ZoneInfo) -> datetime:
    if bucket == "minute":
        return start + timedelta(minutes=1)
    if bucket == "hour":
        # Counted in UTC, so the hour that a clock repeats is two buckets. Some clocks move by half an hour.
        return start + timedelta(minutes=60 - start.astimezone(zone).minute)
    # On the clock, so a day may have 23 hours or 25.
    return _start(bucket, start.astimezone(zone) + timedelta(days=1 if bucket == "day" else 31))
