"""Whatever mix of summaries, calls and cached rollups an answer comes from, it is what plain SQL over `calls` gives."""

import random
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.catalog import connect
from fleetmeter_warehouse.reports import planner
from fleetmeter_warehouse.reports.buckets import bucket_starts
from fleetmeter_warehouse.reports.ranges import parse_range
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.usage import usage
from fleetmeter_warehouse.rollups import FIGURES, TOKENS
from tests.query.fleet import LENGTH, START, TENANTS, client_of, compaction, get
from tests.support.books import Books, call, price, timing, utc

times = st.one_of(
    st.none(),
    st.integers(-8, 4 * 96 + 8).map(lambda quarters: START + quarters * timedelta(minutes=15)),
    st.floats(0, 1).map(lambda share: START + share * LENGTH),
)
questions = st.fixed_dictionaries(
    {
        "ends": st.tuples(times, times).map(lambda ends: sorted(ends) if all(ends) else ends),
        "by": st.lists(st.sampled_from([*DIMENSIONS, "tag.project", "tag.Project"]), unique=True, max_size=3),
        "bucket": st.sampled_from([None, "minute", "hour", "day", "month"]),
        "tz": st.sampled_from(["UTC", "Europe/Budapest", "Asia/Kathmandu", "America/St_Johns"]),
        "filters": st.lists(
            st.sampled_from(
                [
                    ("tenant", TENANTS[1:]),
                    ("job", ["", "chat"]),
                    ("node", ["gpu-2"]),
                    ("outcome", ["error"]),
                    ("user", ["", "=bob"]),
                    ("tag.project", ["o'hare", ""]),
                    ("tag.env", ["prod"]),
                ]
            ),
            max_size=2,
        ).map(dict),
    }
)


@pytest.fixture(scope="module")
def plain(fleet):
    with connect(fleet.snapshot()) as connection:
        yield connection


def by_api(api, route, ends, by, bucket, tz, filters):
    since, until = (end and end.isoformat() for end in ends)
    rows = get(api, route, since=since, until=until, by=",".join(by), bucket=bucket, tz=tz, **filters)["data"]
    keys = [(bucket and datetime.fromisoformat(row["bucket"]).timestamp(), *(row[key] for key in by)) for row in rows]
    assert len(set(keys)) == len(keys)
    return {key: row for key, row in zip(keys, rows, strict=True) if row["calls"]}


def column(dimension):
    return f"tags['{dimension[4:]}']" if dimension.startswith("tag.") else dimension


def by_sql(plain, columns, ends, by, bucket, tz, filters):
    plain.execute(f"SET TimeZone = '{tz}'")
    start = {
        None: "NULL",
        "minute": "epoch_us(ended_at) // 60_000_000 * 60",
        "hour": "epoch_us(ended_at) // 60_000_000 * 60 - 60 * minute(ended_at)",
    }.get(bucket, f"epoch(date_trunc('{bucket}', ended_at))")
    tests = ["ended_at >= coalesce(?, ended_at)", "coalesce(ended_at < ?::TIMESTAMPTZ, true)"]
    tests += [f"coalesce({column(name)}, '') IN ?" for name in filters]
    selected = ", ".join([start, *map(column, by), *columns.values()])
    query = f"SELECT {selected} FROM calls WHERE {' AND '.join(tests)} GROUP BY ALL HAVING count(*) > 0"
    rows = plain.execute(query, [*ends, *filters.values()]).fetchall()
    return {row[: 1 + len(by)]: dict(zip(columns, row[1 + len(by) :], strict=True)) for row in rows}


@settings(max_examples=120)
@given(question=questions)
def test_usage_is_exact(api, plain, question):
    check_usage(api, plain, question)


def check_usage(api, plain, question):
    columns = {name: f"coalesce(sum({name}), 0)" for name in (*TOKENS, "seconds")}
    columns |= {"calls": "count(*)", "cost": "sum(cost)", "unpriced_calls": "count(*) - count(cost)"}
    answered = {
        key: {name: None if row[name] is None else Decimal(str(row[name])) for name in columns}
        for key, row in by_api(api, "usage", **question).items()
    }
    assert answered == by_sql(plain, columns, **question)


def test_minutes_from_after_the_last_call_are_none(api):
    assert get(api, "usage", since=(START + 2 * LENGTH).isoformat(), bucket="minute")["data"] == []


@settings(max_examples=40)
@given(question=questions.filter(lambda question: question["bucket"] != "minute"))
def test_means_are_exact_and_percentiles_within_two_percent(api, plain, question):
    check_speed(api, plain, question)


def check_speed(api, plain, question):
    columns = {"calls": "count(*)", "concurrency_mean": "avg(concurrency)"}
    for figure in FIGURES:
        columns |= {f"{figure}_count": f"count({figure})", f"{figure}_mean": f"avg({figure})"}
        columns |= {f"{figure}_p{percent}": f"quantile_disc({figure}, 0.{percent})" for percent in (50, 95, 99)}
    answered, expected = by_api(api, "speed", **question), by_sql(plain, columns, **question)
    assert answered.keys() == expected.keys()
    for key, row in expected.items():
        for name, value in row.items():
            error = 0.02 if name[-2:].isdigit() else 1e-9
            assert answered[key][name] == value or abs(answered[key][name] / value - 1) < error, (key, name)


@pytest.mark.parametrize("route", ["usage", "speed"])
def test_adding_up_along_the_way_changes_nothing(api, monkeypatch, route):
    question = {"by": "node", "outcome": "ok", "bucket": "day", "tz": "Asia/Tokyo"}
    at_the_end = get(api, route, **question)["data"]
    monkeypatch.setattr(planner, "_PENDING_BYTES_MAX", 0)
    assert get(api, route, **question)["data"] == [pytest.approx(row) for row in at_the_end]


def test_the_day_of_a_clock_change_has_25_hours_that_sum_to_it(api):
    day = {"since": "2026-10-25", "until": "2026-10-26", "tz": "Europe/Budapest", "by": ""}
    hours, [whole] = get(api, "usage", bucket="hour", **day)["data"], get(api, "usage", bucket="day", **day)["data"]
    assert len(hours) == 25
    assert [row["bucket"] for row in hours[2:4]] == ["2026-10-25T02:00:00+02:00", "2026-10-25T02:00:00+01:00"]
    assert sum(Decimal(row["cost"]) for row in hours) == Decimal(whole["cost"])


@pytest.mark.parametrize(
    ("bucket", "zone", "since", "starts"),
    [
        pytest.param(
            "day",
            "America/Santiago",
            "2026-09-05",
            ["05T00:00-04:00", "06T01:00-03:00", "07T00:00-03:00"],
            id="a day without a midnight",
        ),
        pytest.param(
            "day",
            "America/Havana",
            "2026-10-31",
            ["31T00:00-04:00", "01T00:00-04:00", "02T00:00-05:00"],
            id="a day with two",
        ),
        pytest.param(
            "hour",
            "Australia/Lord_Howe",
            "2026-10-04T01:10",
            ["04T01:00+10:30", "04T02:30+11:00", "04T03:00+11:00"],
            id="a clock that moves by half an hour",
        ),
        pytest.param("month", "Asia/Tokyo", "2028-01-31", ["01T00:00+09:00"] * 3, id="months from a month's end"),
    ],
)
def test_buckets_follow_odd_clocks(bucket, zone, since, starts):
    first = parse_range(since, None, zone).since
    found = bucket_starts(bucket, first, first + timedelta(days=40), ZoneInfo(zone))[:3]
    assert [from_microseconds(us).astimezone(ZoneInfo(zone)).isoformat("T", "minutes")[8:] for us in found] == starts


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("168h", "2026-12-01T12:00"),
        ("1.5d", "2026-12-07T00:00"),
        ("now", "2026-12-08T12:00"),
        ("2026-12-01", "2026-11-30T23:00"),
        ("2026-12-01 10:00", "2026-12-01T09:00"),
        ("2026-12-01T10:00:00Z", "2026-12-01T10:00"),
        pytest.param("2026-12-01T10:00:00.5 02:00", "2026-12-01T08:00:00.5", id="a plus sign lost in a URL"),
    ],
)
def test_times_as_people_type_them(text, time):
    assert parse_range(text, None, "Europe/Budapest", now=utc("2026-12-08T12:00")).since == utc(time)


def test_top_keeps_the_costliest_rows_and_the_whole_total(api):
    every, top = get(api, "usage", by="tenant,job"), get(api, "usage", by="tenant,job", top=3)
    assert top["data"] == sorted(every["data"], key=lambda row: -Decimal(row["cost"]))[:3]
    assert top["total"] == every["total"] == get(api, "usage", by="")["data"][0]


@pytest.mark.parametrize("per_token", ["0", "0.000001", "1000"])
def test_top_finds_jobs_that_are_costly_only_in_sum(books, per_token):
    choose = random.Random(per_token)
    days = [f"2026-12-{day:02}T10:00:00Z" for day in range(1, 9)]
    brief = [
        call(job=f"brief-{n}", input_tokens=choose.randrange(50), ended_at=choose.choice(days)) for n in range(900)
    ]
    steady = [call(job=f"steady-{n}", input_tokens=n, ended_at=day) for n in range(12) for day in days]
    books.store(price(per_million_input=per_token), *brief, *steady)
    compaction(books)
    ranked = books.rows("SELECT job FROM calls GROUP BY job ORDER BY sum(cost) DESC, count(*) DESC, job")
    with client_of(books) as api:
        for top in (1, 20, 5_000):
            assert [(row["job"],) for row in get(api, "usage", by="job", top=top)["data"]] == ranked[:top]


def test_top_adds_up_all_jobs_if_they_are_too_many_to_rank(fleet):
    def costliest(**limit):
        with Reader(Database(fleet.ledger, **limit)) as reader:
            return usage(reader, Selection(), ["job"], top=2)

    assert costliest(memory_mb_max=0.004) == costliest()


def test_answers_follow_compaction_late_calls_and_new_prices(books):
    two_seconds = {"sent_at": "2026-12-01T09:59:58Z"}
    with client_of(books) as api:

        def total():
            sums = get(api, "usage")["total"]
            return sums["calls"], Decimal(sums["cost"])

        assert total() == (0, 0)
        assert get(api, "speed", bucket="day")["data"] == get(api, "calls")["data"] == []
        books.store(price(per_second="1"), call(**two_seconds))
        assert total() == (1, 2)
        compaction(books)
        assert total() == (1, 2)
        books.store(call(**two_seconds))
        assert total() == (2, 4)
        books.store(price(per_second="3"))
        assert total() == (2, 12)


def test_the_largest_values_add_up_exactly(books):
    calls = [call(input_tokens=10**12 - 1) for _ in range(50)]
    timings = [timing(one, decode_tps=1e9, queued_ms=0) for one in calls]
    books.store(price(per_million_input="999999.999999"), *calls, *timings)
    compaction(books)
    with client_of(books) as api:
        assert Decimal(get(api, "usage")["total"]["cost"]) == books.value("SELECT sum(cost) FROM calls") > 10**13
        [row] = get(api, "speed")["data"]
    assert (row["decode_tps_p99"], row["queued_ms_p50"]) == (pytest.approx(1e9, rel=0.02), 0)


@pytest.mark.parametrize("bucket", [None, "minute"])
def test_the_speeds_of_nodes_come_from_what_the_stream_folded(tmp_path, bucket):
    books = Books(tmp_path)
    calls = [call(ended_at=f"2026-12-01T10:0{number % 3}:30Z") for number in range(30)]
    books.store(*(line for event in calls for line in (event, timing(event, decode_tps=40))))
    [file] = books.snapshot().files("call")
    (tmp_path / "ledger" / file.path).unlink()
    with client_of(books) as api:
        rows = get(api, "speed", bucket=bucket)["data"]
    assert (sum(row["calls"] for row in rows), rows[0]["decode_tps_mean"]) == (30, 40)
