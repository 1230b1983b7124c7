"""Day rollups change how quick a report is, and nothing else."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.budgets import Account, BudgetPeriod
from fleetmeter_core.price_book import to_picos
from fleetmeter_streams import day_rollups
from fleetmeter_streams.day_rollups import refresh_day_rollups
from fleetmeter_streams.forget import with_column
from fleetmeter_streams.retention import Retention
from fleetmeter_streams.verify import differences
from fleetmeter_warehouse.catalog import connect
from fleetmeter_warehouse.kinds.day_rollup import KIND
from fleetmeter_warehouse.reports.spend import Spend
from tests.query.fleet import client_of, command, compaction, events, get
from tests.query.test_reports import check_speed, check_usage, times
from tests.support.books import Books, call, ndjson, price
from tests.support.statements import compact_each

ZONE = "Asia/Kathmandu"


def roll_up_days(books):
    small_groups = mock.patch.dict(vars(KIND), rows_per_group=8)
    with (
        mock.patch.multiple(day_rollups, DAY_CALLS_MIN=1, SETTLED_MS=0, CALLS_PER_TENANT_AND_SERVER_MIN=0),
        small_groups,
    ):
        while refresh_day_rollups(books.ledger):
            pass


def rolled_up(folder, seeds):
    books = Books(folder, billing={"timezone": ZONE})
    books.store(price(per_second="0.0004"), price(model="big", per_million_input="3.1", per_million_output="15"))
    for seed in seeds:
        books.store(*events(seed, 300))
        compact_each(books)
    roll_up_days(books)
    return books


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each day has two runs of files that overlap in time, and late calls besides."""
    with mock.patch("fleetmeter_warehouse.day_rollups.RUN_CALLS_MAX", 190):
        books = rolled_up(tmp_path_factory.mktemp("books"), [1, 2, 3])
        books.store(*events(4, 40))
        with client_of(books) as api, connect(books.snapshot()) as plain:
            yield api, plain


def questions(*shapes):
    def question(ends, shape, bucket, tz):
        ends = sorted(ends) if all(ends) else ends
        return {"ends": ends, "by": shape[0], "filters": shape[1], "bucket": bucket, "tz": tz}

    buckets, zones = st.sampled_from([None, "hour", "day", "month"]), st.sampled_from([ZONE, "UTC", "Asia/Tokyo"])
    return st.builds(question, st.tuples(times, times), st.sampled_from(shapes), buckets, zones)


OF_SPEED = (["node", "model"], {}), (["tag.project"], {"tenant": ["acme"]}), ([], {"tag.env": ["prod", ""]})
OF_SPEED += ((["node", "model"], {"tenant": ["acme"]}),)
OF_USAGE = *OF_SPEED, (["outcome"], {}), (["job"], {}), (["user", "key_id"], {}), (["tenant"], {"user": ["ada"]})


@settings(max_examples=30)
@given(question=questions(*OF_USAGE))
def test_usage_is_exact(served, question):
    check_usage(*served, question)


@settings(max_examples=10)
@given(question=questions(*OF_SPEED))
def test_speeds_are_right(served, question):
    check_speed(*served, question)


@pytest.fixture
def books(tmp_path):
    return rolled_up(tmp_path, [1])


def check_whole_days(api, books, zone):
    with connect(books.snapshot()) as plain:
        question = {"ends": (None, None), "by": ["tenant", "user"], "filters": {}, "bucket": "day", "tz": zone}
        check_usage(api, plain, question)


def test_whole_days_need_no_other_file(books):
    for file in books.snapshot().all_files():
        if file.kind not in (KIND.name, "control"):
            (books.settings.data_dir / "ledger" / file.path).unlink()
    with client_of(books) as api:
        for route, by in [("usage", "tenant"), ("usage", "user"), ("usage", "tag.project"), ("speed", "node")]:
            assert sum(row["calls"] for row in get(api, route, by=by, bucket="day")["data"]) == 300
        of_tenants = (get(api, "speed", tenant=row["tenant"]) for row in get(api, "usage", by="tenant")["data"])
        assert sum(row["calls"] for answer in of_tenants for row in answer["data"]) == 300


@pytest.mark.parametrize("users", [["ada"], ["=bob", "cy"], ["ada", ""]])
def test_a_user_is_found_in_whichever_row_group(served, users):
    check_usage(
        *served, {"ends": (None, None), "by": ["tenant"], "filters": {"user": users}, "bucket": "day", "tz": ZONE}
    )


def test_a_budget_counts_each_call_once(books):
    running, account = Spend(), Account("acme", "user", "ada")
    for change in ([price(provider="cloud", model="unpriced", per_million_input="2")], events(2, 60), []):
        spent = to_picos(books.value("SELECT sum(cost) FROM calls WHERE tenant = 'acme' AND user = 'ada'"))
        for spend in (running, Spend()):
            assert spend.totals(books.snapshot(), {account})[BudgetPeriod(account, "total", None)] == spent
        books.store(*change)
        roll_up_days(books)


def test_no_change_lets_a_stale_one_answer(books, tmp_path):
    def run(*arguments):
        assert command(books, *arguments).exit_code == 0

    log = tmp_path / "log.ndjson"
    log.write_bytes(ndjson(call(ended_at="2026-10-24T10:00:00Z", user="late")))
    changes = [
        lambda: books.store(price(per_second="2")),
        lambda: run("import", str(log)),
        lambda: run("import", "--undo", str(log)),
        lambda: run("reassign", "--tenant", "globex", "--to", "initech", "--reason", "rename"),
    ]
    with client_of(books) as api:
        for change in changes:
            before = books.snapshot().files(KIND.name)
            change()
            compaction(books)
            check_whole_days(api, books, ZONE)
            roll_up_days(books)
            check_whole_days(api, books, ZONE)
            assert len(books.snapshot().files(KIND.name)) == len(before) != 0
            assert books.snapshot().files(KIND.name) != before


def test_a_new_zone_gets_its_own_days(books):
    assert command(books, "billing", "set", "--timezone", "Asia/Tokyo").exit_code == 0
    with client_of(Books(books.settings.data_dir)) as api:
        check_whole_days(api, books, "Asia/Tokyo")
    before = books.snapshot().files(KIND.name)
    roll_up_days(books)
    assert set(before).isdisjoint(books.snapshot().files(KIND.name))


def test_retention_leaves_none_of_a_day_that_it_sums_up(books):
    assert command(books, "close", "2026-10", "--force").exit_code == 0
    retention = Retention(books.ledger, months=0)
    while retention.work():
        pass
    with client_of(books) as api:
        assert [(row["user"], row["calls"]) for row in get(api, "usage", by="user")["data"]] == [(None, 300)]
    roll_up_days(books)
    assert not books.snapshot().files(KIND.name)


def test_a_quiet_day_gets_none(tmp_path):
    books = Books(tmp_path)
    books.store(*events(1, 50))
    compaction(books)
    with mock.patch.object(day_rollups, "SETTLED_MS", 0):
        assert not refresh_day_rollups(books.ledger)


def test_a_worker_makes_them_and_passes_over_a_damaged_day(tmp_path, caplog):
    books = Books(tmp_path)
    books.store(*events(1, 50))
    compaction(books)
    damaged, *sound = books.snapshot().files("call")
    (tmp_path / "ledger" / damaged.path).write_bytes(b"torn")
    with mock.patch.multiple(day_rollups, DAY_CALLS_MIN=1, SETTLED_MS=0):
        while books.step.tend():
            pass
    assert {file.day for file in books.snapshot().files(KIND.name)} == {file.day for file in sound}
    assert caplog.text.count(f"Reports on {damaged.day} will be slower") == 1


def test_a_forgotten_user_leaves_them(books):
    command(books, "forget", "--user", "ada")
    assert books.value("SELECT count(*) FROM calls WHERE user = 'ada'") == 0
    assert not list(books.settings.data_dir.glob(f"ledger/kind={KIND.name}/*/*"))


def test_verify_finds_one_that_is_wrong_or_lost(books):
    snapshot = books.snapshot()
    assert not list(differences(snapshot))
    wrong, lost, *_ = snapshot.files(KIND.name)
    rows = snapshot.store.read(wrong)
    snapshot.store.write_file(KIND, wrong.day, wrong.name, with_column(rows, "calls", rows["input_tokens"]))
    snapshot.store.discard([lost])
    assert [found.split()[0] for found in differences(snapshot)] == [wrong.path, lost.path]
