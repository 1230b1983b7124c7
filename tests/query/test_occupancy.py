from zoneinfo import ZoneInfo

import pytest

from fleetmeter_warehouse.reports.occupancy import occupancy
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.selection import Filters, Selection
from tests.support.books import Books, call, utc
from tests.support.statements import reader_of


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
