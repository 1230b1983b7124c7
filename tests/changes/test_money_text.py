"""People read sums in cents, and programs get them exactly."""

from decimal import Decimal

import pytest

from fleetmeter_core.text import money_text
from tests.support.books import call, price
from tests.support.statements import node_cost, ran


@pytest.mark.parametrize(
    ("amount", "currency", "options", "text"),
    [
        ("1234.565000000001", "USD", {}, "1,234.57"),
        ("0.125", "USD", {}, "0.13"),
        ("0E-12", "USD", {"signed": True}, "+0.00"),
        ("0.000041700000", "USD", {}, "0.000042"),
        ("-0.0015", "USD", {"signed": True}, "-0.0015"),
        ("0.00999", "USD", {}, "0.01"),
        ("1200.4", "JPY", {}, "1,200"),
        ("0.404", "JPY", {}, "0.4"),
        ("1.2", "KWD", {}, "1.200"),
        ("0.01549", "USD", {"like": Decimal("0.015000")}, "0.015"),
    ],
)
def test_an_amount(amount, currency, options, text):
    assert money_text(Decimal(amount), currency, **options) == text


def test_tables_round_sums_but_not_prices_or_limits(cli):
    cli.books.store(
        price(per_million_output="1.23456"),
        call(tenant="large", output_tokens=10**9),
        ran("small", "2026-12-01T10:00", "2026-12-01T10:01", output_tokens=100),
        node_cost("2026-12-01T10:00", "2026-12-01T11:00", "0.25"),
    )
    large, small = cli("usage --by tenant").splitlines()[2:4]
    assert (large.split()[-1], small.split()[-1], large.index(".")) == ("1,234.56", "0.00012", small.index("."))
    assert [row["cost"] for row in cli.rows("usage --by tenant")] == ["1234.560000000000", "0.000123456000"]
    assert cli("gpus").splitlines()[2].split()[4:7] == ["0.0042", "0.25", "0.25"]
    assert "is 0.015 USD, of which 0.00012 is spent" in cli("budget set --tenant small --limit 0.015")
    assert cli("budget list").splitlines()[2].split()[3:6] == ["0.015", "0.00012", "0.01"]
    assert "1.23456" in cli("prices list")
