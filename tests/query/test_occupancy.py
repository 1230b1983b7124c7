import random
from collections import Counter
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from fleetmeter_warehouse.reports.occupancy import occupancy
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.selection import Filters, Selection
from tests.support.books import Books, call, utc
from tests.support.statements import compact_each, reader_of


@pytest.mark.parametrize(
    ("since", "until", "bucket", "zone", "expected"),
    [
        ("10:20", "10:29", "minute", "UTC", {"10:25": 0.5, "10:26": 1, "10:27": 1, "10:28": 1}),
        ("10:34", "11:00", "minute", "UTC", {"10:34": 1, "10:35": 0.5}),
        ("00:00", "23:00", "hour", "Asia/Kolkata", {"09:30": 4.5 / 60, "10:30": 5.5 / 60}),
        ("00:00", "23:00", "month", "UTC", {"00:00": 10 / (31 * 1440)}),
        ("12:00", "13:00", "hour", "UTC", {}),
    ],
)
def test_a_call_of_ten_minutes_takes_one_slot_for_ten_minutes(tmp_path, since, until, bucket, zone, expected):
    books = Books(tmp_path)
    times = {"sent_at": "2026-12-01T10:25:30Z", "ended_at": "2026-12-01T10:35:30Z"}
    books.store(call(**times), call(**times, tenant="other"), call())
    period = TimeRange(utc(f"2026-12-01T{since}"), utc(f"2026-12-01T{until}"), ZoneInfo(zone))
    with reader_of(books) as reader:
        rows = occupancy(reader, Selection(period, Filters.of({"tenant": ["acme"]})), bucket).to_pylist()
    assert {f"{row['bucket']:%H:%M}": row["slots_in_use"] for row in rows} == pytest.approx(expected)


@pytest.mark.parametrize(("bucket", "minutes", "count"), [("minute", 1, 90), ("hour", 60, 30), ("day", 1440, 3)])
def test_each_bucket_has_its_overlap_with_every_call(tmp_path, monkeypatch, bucket, minutes, count):
    """Many calls begin or end right on an edge, and some run for days past both ends of the range."""
    monkeypatch.setattr("fleetmeter_warehouse.reports.file_groups.GROUP_CALLS_MIN", 20)
    books, chance, length = Books(tmp_path), random.Random(bucket), timedelta(minutes=minutes)
    since, calls = utc("2026-12-10T00:00"), []
    for _ in range(300):
        sent_at = since + chance.randint(-8, 4 * count + 8) * length / 4
        calls.append((chance.choice("ab"), sent_at, sent_at + chance.choice([0, 1, 2, 4, 9]) * length / 4))
    calls.append(("a", since - timedelta(days=3), since + timedelta(days=9)))
    for some in (calls[:200], calls[200:]):
        compact_each(books)
        assert not books.store(*(call(node=node, sent_at=sent, ended_at=ended) for node, sent, ended in some)).rejects
    expected = Counter()
    for start in (since + place * length for place in range(count)):
        for node, sent_at, ended_at in calls:
            expected[start, node] += max((min(ended_at, start + length) - max(sent_at, start)) / length, 0)
    with reader_of(books) as reader:
        rows = occupancy(reader, Selection(TimeRange(since, since + count * length)), bucket).to_pylist()
    assert {(row["bucket"], row["node"]): row["slots_in_use"] for row in rows} == pytest.approx(dict(+expected))
