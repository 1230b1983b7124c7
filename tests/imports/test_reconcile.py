from decimal import Decimal

import pytest

from tests.imports import exports
from tests.imports.exports import csv, december, openai_usage
from tests.query.fleet import client_of
from tests.support.books import call, mint_key, ndjson, price

MILLION = 1_000_000


def metered(day, millions=1, model="gpt-5", provider="openai", **fields):
    ended_at = f"2026-12-{day:02}T10:00:00Z"
    return call(provider=provider, model=model, ended_at=ended_at, input_tokens=millions * MILLION, **fields)


def store(cli, *events):
    cli.write("events.ndjson", ndjson(price(provider="openai", model="gpt-5", per_million_input="2"), *events))
    cli("import events.ndjson")


def cost_export(**amounts):
    rows = (f'{december(int(day[1:]))},{amount},usd,"gpt-5-2025-08-07, input",,' for day, amount in amounts.items())
    return csv(exports.OPENAI_COST, *rows)


def differences(cli, options=""):
    rows = cli.rows(f"reconcile bill.csv {options}")
    return [(int(row["day"][-2:]), row["difference"] and Decimal(row["difference"]), row["cause"]) for row in rows]


def adjustments(cli):
    return [(row["tenant"], row["amount_due"]) for row in cli.rows("export --month 2026-12") if row["entry"]]


def test_a_usage_export_shows_what_the_counts_explain(cli):
    failed = metered(1, 0, outcome="error")
    store(
        cli, metered(1), failed, metered(3), metered(5, 2, tokens_estimated=True), metered(7), metered(9, model="new")
    )
    rows = [(1, 1, MILLION, 0), (3, 4, 5 * MILLION, 0), (5, 1, 3 * MILLION, 0), (9, 1, MILLION, 0, 0, "new")]
    cli.write("bill.csv", csv(exports.OPENAI_USAGE, *(openai_usage(*row) for row in rows)))
    version = cli.books.snapshot().version
    assert differences(cli) == [
        (1, 0, None),
        (3, 8, "unmetered"),
        (5, 2, "estimates"),
        (7, -2, "not_billed"),
        (9, None, "no_price"),
    ]
    assert "2026-12-01 to 2026-12-09: billed 18.00, metered 10.00, difference +8.00 USD." in cli("reconcile bill.csv")
    assert "new has no price on 2026-12-09" in cli.error("reconcile", "bill.csv", "--book", "--reason", "x")
    assert cli.books.snapshot().version == version


@pytest.mark.parametrize(
    ("billed", "causes"),
    [
        pytest.param({"d1": 2.5, "d2": 5, "d3": 7.5}, ["rate"] * 3, id="each day is off by a quarter"),
        pytest.param({"d1": 2, "d2": 9, "d3": 6}, [None, "unmetered", None], id="one day stands out"),
        pytest.param({"d1": 1.5, "d2": 4.5, "d3": 6}, ["midnight", "midnight", None], id="two days even out"),
    ],
)
def test_a_cost_export_shows_its_causes_by_their_pattern(cli, billed, causes):
    store(cli, *(metered(day, day) for day in (1, 2, 3)))
    cli.write("bill.csv", cost_export(**billed))
    assert [cause for _, _, cause in differences(cli)] == causes


def test_display_names_rounding_and_dollars_in_books_of_euros(cli):
    cli("billing set --currency EUR")
    model = {"provider": "claude", "model": "claude-3-5-haiku-20241022"}
    store(cli, price(**model, per_million_input="0.9045"), metered(1, **model))
    start = "2026-12-01,Claude Haiku 3.5,Ops,ci,message,≤ 200k"
    cli.write(
        "bill.csv", csv(exports.ANTHROPIC_COST, f"{start},input_no_cache,0.50,token", f"{start},output,0.51,token")
    )
    assert "fleetmeter fx USD RATE --from 2026-12-01" in cli.error("reconcile", "bill.csv")
    cli("fx USD 0.9 --from 2026-12-01")
    assert "give --set provider=claude." in cli("reconcile bill.csv")
    assert differences(cli, "--set provider=claude") == [(1, Decimal("0.0045"), None)]


def test_a_log_of_calls_with_equal_tokens_shows_a_wrong_rate(cli):
    store(cli, metered(1, output_tokens=100))
    cli.write("bill.csv", exports.json_lines(exports.spend_log("a", 0, prompt_tokens=MILLION, spend=1.25)))
    assert differences(cli) == [(1, Decimal("-0.75"), "rate")]


def test_booking_twice_books_once_and_a_later_bill_replaces_it(cli):
    store(cli, metered(1), metered(2, 2, tenant="globex"))
    cli.write("half.csv", cost_export(d1=5, d2=4))
    book = "--book --reason 'December invoice'"
    assert "Booked +3.00 USD for all tenants in 2026-12" in cli(f"reconcile half.csv {book}")
    assert "Already booked" in cli(f"reconcile half.csv {book}")
    assert adjustments(cli) == [("acme", "1.00"), ("globex", "2.00")]

    cli.write("whole.csv", cost_export(d1=5, d2=4, d31=7))
    assert "Took back reconcile/openai/2026-12-01/2026-12-02." in cli(f"reconcile whole.csv {book} --tenant acme")
    assert adjustments(cli) == [("acme", "10.00")]
    assert "only some of those days" in cli.error("reconcile", "half.csv", "--book", "--reason", "again")
    assert "0 stored, 0 repeated, 0 rejected, 3 left out." in cli("import whole.csv")
    assert cli.books.rows("SELECT count(*) FROM calls") == [(2,)]

    store(cli, metered(1, 5))
    cli(f"reconcile whole.csv {book}")
    assert adjustments(cli) == []


def test_only_a_whole_bill_of_a_known_kind_is_compared(cli):
    store(cli)
    cli.write("bill.csv", cost_export(d1=5, d2="lots"))
    assert "line 3: amount_value: 'lots' is not a number" in cli.error("reconcile", "bill.csv")
    cli.write("bill.csv", csv("day,cost", "2026-12-01,5"))
    assert "its header is none of these: OpenAI's usage export" in cli.error("reconcile", "bill.csv")


def test_over_http_finance_may_book_and_a_tenant_may_not_look(cli):
    (finance, finance_secret), (tenant, tenant_secret) = mint_key("finance"), mint_key("tenant", tenant="acme")
    store(cli, metered(1))
    cli.books.store(finance, tenant)
    with client_of(cli.books) as api:

        def post(path, secret):
            return api.post(path, content=cost_export(d1=5), headers={"Authorization": f"Bearer {secret}"})

        assert post("/v1/reconcile", tenant_secret).status_code == 403
        assert Decimal(post("/v1/reconcile", finance_secret).json()["days"][0]["difference"]) == 3
        assert post("/v1/reconcile/book", finance_secret).status_code == 422
        assert post("/v1/reconcile/book?reason=invoice", finance_secret).status_code == 200
    assert adjustments(cli) == [("acme", "3.00")]
