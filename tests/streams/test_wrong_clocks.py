"""A node whose clock is wrong has served its calls all the same."""

from datetime import UTC, datetime, timedelta

import pytest

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.records import Chunk
from fleetmeter_streams.verify import differences
from fleetmeter_warehouse.reports.capacity.queries import recorded_range
from fleetmeter_warehouse.reports.ranges import TimeRange
from tests.support.books import call, ndjson, price


def from_a_spool(books, *events):
    start = books.snapshot().position("log") or 0
    return books.step.apply([Chunk("log", start, start + 1, [ndjson(*events)], [start])])


@pytest.mark.parametrize("days_fast", [3, 31, 366])
def test_its_calls_are_billed_once_and_the_worker_names_it(books, caplog, days_fast):
    books.store(price(per_million_output=1000), honest := call())
    ended_at = datetime.now(UTC) + timedelta(days=days_fast)
    calls = [call(node="fast", ended_at=ended_at, output_tokens=100) for _ in range(30)]
    from_a_spool(books, *calls)
    from_a_spool(books, *calls)
    assert books.rows("SELECT count(*), sum(cost) FROM calls WHERE node = 'fast'") == [(30, 3)]
    assert (books.rejects(), list(differences(books.snapshot()))) == ([], [])
    [message] = caplog.messages
    assert message.startswith("The clock of 'fast' is over 2 days ahead")
    if days_fast > 3:
        since, until = recorded_range(books.snapshot(), TimeRange())
        assert since < datetime.fromisoformat(honest["ended_at"]) < until


@pytest.mark.parametrize("ended_at", ["1970-01-01T00:05:00Z", "2999-01-01T00:00:00Z"])
def test_a_clock_that_is_years_out_is_not_passed_over_in_silence(books, caplog, ended_at):
    from_a_spool(books, call(ended_at=ended_at), call(ended_at=ended_at))
    [message] = caplog.messages
    assert message.startswith("2 lines went to `rejects`, such as log at 0, line 1: 'ended_at is")


def test_a_worker_whose_clock_was_reset_rejects_no_call_even_with_no_coordinator(books, monkeypatch):
    books.store(price(per_million_output=1000))
    monkeypatch.setattr(fleet_clock, "now", lambda: datetime(2000, 1, 1, tzinfo=UTC))
    from_a_spool(books, call(ended_at=datetime.now(UTC)))
    assert (books.value("SELECT count(*) FROM calls"), books.rejects()) == (1, [])


def test_an_import_still_refuses_a_future_date_since_its_user_is_told(books):
    [reject] = books.store(call(ended_at=datetime.now(UTC) + timedelta(days=3))).rejects
    assert reject.reason == "ended_at is over 2 days in the future"
