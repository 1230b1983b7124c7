from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.support.books import call

GPT_5 = {"provider": "openai", "model": "gpt-5", "input_tokens": 10**6}


@pytest.fixture
def euros(cli):
    cli("billing set --currency EUR")
    return cli


def costs(cli):
    cli("verify")
    return [
        cost and str(cost.normalize()) for (cost,) in cli.books.rows("SELECT cost FROM calls ORDER BY ended_at, id")
    ]


def test_books_in_euros_adopt_dollar_prices_at_the_rate_of_each_calls_end(euros):
    euros.books.store(*(call(**GPT_5, ended_at=f"2026-12-{day}T10:00:00Z") for day in (10, 20)))
    assert "fleetmeter fx USD RATE" in euros.error("prices", "adopt")
    assert "1 USD = 0.92 EUR\n" in euros("fx usd 0.92")
    euros("prices adopt")
    assert costs(euros) == ["1.15", "1.15"]
    assert "Re-priced 1 call. Charges changed by -0.15 EUR." in euros("fx USD 0.8 --from 2026-12-15 --reason ECB")
    assert "nothing changed" in euros("fx USD 0.80 --from 2026-12-15")
    assert costs(euros) == ["1.15", "1"]
    assert [(Decimal(row["rate"]), row["reason"]) for row in euros.rows("fx")] == [
        (Decimal("0.92"), None),
        (Decimal("0.8"), "ECB"),
    ]
    euros("fx USD none")
    assert costs(euros) == ["1.15", "1.15"]
    euros("fx USD none")
    assert costs(euros) == [None, None]
    assert "USD has no exchange rate" in euros.error("fx", "USD", "none")


def test_a_reported_cost_is_unpriced_until_its_currency_has_a_rate(euros):
    euros.books.store(
        call(**GPT_5, id="a", reported_cost="2.5"), call(**GPT_5, id="b", reported_cost=3, reported_currency="EUR")
    )
    assert costs(euros) == [None, "3"]
    euros("fx USD 0.9")
    assert costs(euros) == ["2.25", "3"]
    euros("billing set --currency USD")
    assert costs(euros) == ["2.5", None]


def test_a_tenants_rate_in_euros_follows_a_list_price_in_dollars(euros):
    euros.books.store(call(**GPT_5, output_tokens=10**6))
    euros("fx USD 0.9")
    euros("prices adopt")
    assert "follows openai/gpt-5" in euros(
        "provider model openai gpt-5 --tenant acme --per-million-input 2 --from 2026-12-01"
    )
    assert costs(euros) == ["11"]
    change = "provider model openai gpt-5 --per-million-output 20 --from 2026-12-01"
    assert "is in USD, so name the currency" in euros.error(*change.split())
    euros(f"{change} --currency USD")
    assert costs(euros) == ["2E+1"]


def test_a_rate_from_a_fast_clock_does_not_outlast_a_later_one(euros):
    euros("fx USD 0.9")
    ahead = datetime.now(UTC) + timedelta(hours=2)
    euros.books.store({"type": "exchange_rate", "currency": "USD", "rate": 9, "valid_from": ahead, "set_at": ahead})
    euros("fx USD 0.8")
    assert [float(row["rate"]) for row in euros.rows("fx")] == [0.9, 0.8]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("USD 0", "above 0"), ("USD 0,9", "not an amount"), ("EUR 1", "the books are in EUR"), ("dollar 1", "currency")],
)
def test_a_wrong_rate_is_named(euros, arguments, cause):
    assert cause in euros.error("fx", *arguments.split())
