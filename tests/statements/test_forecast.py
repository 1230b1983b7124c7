from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pytest

from fleetmeter_warehouse.outlook import outlook
from tests.query.fleet import client_of
from tests.support.books import call, mint_key, ndjson, price
from tests.support.daily_spend import HABITS, backtest, daily_spend
from tests.support.statements import two_tenants

MONDAY = date(2026, 12, 7)


@pytest.mark.parametrize("habits", ["weekdays", "weekdays and growth", "and busy weeks"])
def test_it_beats_a_straight_line_and_its_range_holds_about_as_often_as_it_says(habits):
    score = backtest(daily_spend(HABITS[habits], fleets=20, seed=7), months=[3, 6, 9, 12])
    assert score.error < score.line_error
    assert 0.8 < score.held < 0.98


def test_a_steady_rise_goes_on_and_a_budget_runs_out_on_its_day():
    coming = outlook([100 + day for day in range(28)], MONDAY, [1] * 10)
    assert coming.expected[0] == pytest.approx(sum(range(128, 138)), rel=0.02)
    assert (coming.day_reaching(300), coming.day_reaching(5000)) == (2, None)


def test_each_series_stands_alone_and_odd_ones_have_finite_answers():
    steady = [10, 12, 9, 11, 10, 0, 0] * 4
    series = [steady, [0] * 28, [0] * 26 + [5, 5], [0] * 10 + [1000] + [0] * 17, [50] * 7 + [0] * 21]
    coming = outlook(series, MONDAY, [0.5, 1, 1, 1, 1, 1, 1])
    assert coming.expected == pytest.approx([47, 0, 32.5, 0, 0], abs=1)
    assert np.isnan(coming.high).tolist() == [False, True, True, False, False]


def working_days(tenant, tokens):
    days = (date(2026, 10, 1) + timedelta(number) for number in range(61))
    return [call(tenant=tenant, ended_at=f"{day}T10:00:00Z", input_tokens=tokens) for day in days if day.weekday() < 5]


def test_november_from_its_tenth_by_command_and_with_a_tenants_key(cli):
    calls = [*working_days("acme", 10_000_000), *working_days("globex", 1_000_000)]
    cli.write("calls.ndjson", ndjson(price(per_million_input="1"), *calls))
    cli("import calls.ndjson")
    cli("tenant globex --markup 10 --from 2026-01-01")
    # October has 22 working days, and November 21, of which 6 come before the 10th.
    rows = cli.rows("forecast --on 2026-11-10")
    assert [(row["tenant"], row["month_before"], row["so_far"], row["forecast"]) for row in rows] == [
        ("acme", "220.00", "60.00", "210.00"),
        ("globex", "24.20", "6.60", "23.10"),
    ]
    assert "2026-11 is at 66.60 USD, and heading for 233.10." in cli("forecast --on 2026-11-10 --by model")
    assert "A range needs 4 whole days" in cli("forecast --on 2026-10-03")
    assert "not between 2015 and today" in cli.error("forecast", "--on", "2999-01-01")

    key, secret = mint_key("tenant", tenant="globex")
    cli.books.store(key)
    with client_of(cli.books) as api:
        api.headers["Authorization"] = f"Bearer {secret}"
        answer = api.get("/v1/forecast?on=2026-11-10").json()
        assert (answer["data"], Decimal(answer["total"]["forecast"])) == (rows[1:], Decimal("23.10"))
        assert api.get("/v1/forecast?tenant=acme").status_code == 403
        assert api.get("/v1/forecast").status_code == 200
        assert [row["tenant"] for row in api.get("/v1/explain?month=2026-11").json()["data"]] == ["globex"]
        assert api.get("/v1/explain?month=2026-11&tenant=acme").status_code == 403


@pytest.mark.parametrize("rule", ["auto", "gpu-cost", "price"])
def test_the_month_before_is_its_statement_under_each_rule_for_local_calls(cli, rule):
    hour = {"sent_at": "2026-10-05T09:00:00Z", "ended_at": "2026-10-05T10:00:00Z", "input_tokens": 10**6}
    calls = [call(**hour), call(**hour, model="free", node="gpu-2"), call(**hour, provider="openai", tenant="globex")]
    prices = [price(per_million_input="1"), price(provider="openai", per_million_input="7")]
    cli.write("calls.ndjson", ndjson(*prices, *calls))
    cli("import calls.ndjson")
    cli(f"billing set --local-calls {rule}")
    for node in ("gpu-1", "gpu-2"):
        cli(f"node {node} --per-gpu-hour 3 --from 2026-10-05 --until 2026-10-06")
    rows = cli.rows("forecast --on 2026-11-02")
    assert [row["month_before"] for row in rows] == [
        {"auto": "4.00", "gpu-cost": "6.00", "price": "1.00"}[rule],
        "7.00",
    ]


@pytest.mark.parametrize(("idle", "due"), [("line", ["1.65", "2.48"]), ("share", ["4.40", "6.60"])])
def test_a_local_model_with_no_price_counts_at_its_gpu_cost(cli, idle, due):
    """Each tenant has 22.5 minutes of a GPU that costs 4.40 an hour, and half of its 75 idle minutes."""
    cli(f"billing set --idle {idle}")
    cli("tenant b --markup 50 --from 2026-10-01")
    cli.books.store(*two_tenants())
    assert [Decimal(str(row["so_far"])) for row in cli.rows("forecast --on 2026-10-02")] == list(map(Decimal, due))
