from datetime import UTC, datetime

import pytest

from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.events.prices import Price
from fleetmeter_streams.retention import Retention
from fleetmeter_streams.verify import differences
from tests.support.books import Books, price
from tests.support.statements import close, exported, ran

NOW = datetime.now(UTC)
MONTHS_AFTER_OCTOBER = (NOW.year - 2026) * 12 + NOW.month - 11
DETAIL = "SELECT count(user), count(key_id), count(tags), count(fingerprint) FROM calls"


def work(cli, months):
    cli.write("fleetmeter.toml", "" if months is None else f"[ledger]\ndetail_months = {months}\n")
    cli("worker --drain")


@pytest.mark.parametrize(
    ("months", "closed", "with_detail"),
    [(None, True, 6), (0, False, 6), (MONTHS_AFTER_OCTOBER + 1, True, 6), (MONTHS_AFTER_OCTOBER, True, 2)],
    ids=["off by default", "open", "too young", "old and closed"],
)
def test_only_a_month_that_is_closed_and_old_loses_its_detail(books, calls, cli, months, closed, with_detail):
    books.store(*calls)
    if closed:
        close(books, "2026-10")
    work(cli, months)
    assert books.rows(DETAIL) == [(with_detail,) * 4]


def test_the_books_are_those_of_a_ledger_that_kept_everything(books, calls, tmp_path):
    whole = Books(tmp_path / "whole")
    whole.store(*books.snapshot().controls(Price), *books.snapshot().controls(NodeCost))

    def same():
        sums = "SELECT tenant, job, ended_at, sum(cost), sum(output_tokens) FROM calls GROUP BY ALL ORDER BY ALL"
        for question in (lambda each: each.rows(sums), lambda each: exported(each, "2026-11")):
            assert question(books) == question(whole)
        assert list(differences(books.snapshot())) == []

    for each in (books, whole):
        each.store(*calls)
        close(each, "2026-10")
    october, retention = exported(books, "2026-10", "focus"), Retention(books.ledger, 0)
    while retention.work():
        same()
    assert (books.rows(DETAIL), exported(books, "2026-10", "focus")) == ([(2, 2, 2, 2)], october)
    resent = books.store(*calls)
    assert (resent.stored, resent.repeated, resent.rejects) == (0, 6, [])

    late = ran("beta", "2026-10-01T10:10", "2026-10-01T10:40", output_tokens=500)
    for each in (books, whole):
        each.store(late, price(per_million_output=4))
    same()
    assert b"2026-10" in exported(books, "2026-11")


def test_a_budget_for_all_time_goes_on_counting_its_user(books, calls, cli):
    books.store(*calls, {"type": "budget", "tenant": "beta", "user": "bob", "limit": 5})
    close(books, "2026-10")
    work(cli, 0)
    assert books.rows("SELECT user, count(*) FROM calls WHERE tenant = 'beta' GROUP BY ALL") == [("bob", 3)]
    assert books.rows(DETAIL) == [(4, 2, 2, 2)]
