"""The ledger holds its own currency and zone."""

from decimal import Decimal

import pytest
from fastapi.testclient import TestClient

from fleetmeter.config import load_settings
from fleetmeter_api.app import create_app
from tests.support.books import Books, call, price

# It ends in December in Berlin, and in November in New York.
SIXTY = call(ended_at="2026-12-01T02:00:00Z", output_tokens=10**6), price(per_million_output=60)


@pytest.fixture
def berlin(cli):
    Books(cli.folder / "fleetmeter-data", billing={"currency": "EUR", "timezone": "Europe/Berlin"}).store(*SIXTY)
    return cli


def charges(cli, month):
    return [(line["charges"], line["currency"]) for line in cli.rows(f"export --month {month}")]


def test_settings_that_disagree_change_nothing_for_a_reader(berlin):
    berlin.write("other.toml", "billing.timezone = 'America/New_York'")
    version = berlin.books.snapshot().version
    berlin("sql 'select 1' --config other.toml")
    for options in ("", " --config other.toml"):
        assert (charges(berlin, f"2026-12{options}"), charges(berlin, f"2026-11{options}")) == ([("60.00", "EUR")], [])
    assert berlin.books.snapshot().version == version
    with TestClient(create_app(load_settings(config="other.toml")), base_url="http://127.0.0.1") as api:
        viewer = api.get("/v1/viewer").json()
        assert (viewer["currency"], viewer["billing_timezone"]) == ("EUR", "Europe/Berlin")
        assert api.get("/v1/usage?since=2026-12-01&until=2026-12-02").json()["total"]["calls"] == 1


@pytest.mark.parametrize("command", ["key create --role admin", "worker --drain", "rebuild", "close 2026-12"])
@pytest.mark.parametrize(("name", "value"), [("currency", "USD"), ("timezone", "UTC"), ("issuer", "Another")])
def test_they_are_an_error_for_a_writer(berlin, command, name, value):
    version = berlin.books.snapshot().version
    berlin.write("fleetmeter.toml", f"billing.{name} = '{value}'")
    assert f"`fleetmeter billing set --{name}`" in berlin.error(*command.split())
    assert berlin.books.snapshot().version == version


def test_billing_set_changes_only_what_it_names(berlin):
    berlin.write("fleetmeter.toml", "billing.timezone = 'America/New_York'")
    berlin("billing set --timezone America/New_York --reason moved")
    assert (charges(berlin, "2026-12"), charges(berlin, "2026-11")) == ([], [("60.00", "EUR")])
    assert "nothing changed" in berlin("billing set --currency EUR")
    assert "Correct or remove timezone under [billing]" in berlin("billing set --timezone UTC")
    assert "not a time zone" in berlin.error("billing", "set", "--timezone", "Mars/Olympus")
    assert "currency: it must be a code" in berlin.error("billing", "set", "--currency", "euro")


@pytest.mark.parametrize("expression", ["sum(cost)", "round(sum(cost), 2)", "sum(cost)::DECIMAL(18, 6)"])
def test_money_is_a_string_whatever_its_column_is_called(berlin, expression):
    name = "amount" if "DECIMAL" in expression else "cost_seconds"
    [row] = berlin.rows(f"sql 'select {expression} as {name}, 2.5::DECIMAL(18, 6) as seconds from calls'")
    assert (type(row[name]), Decimal(row[name]), row["seconds"]) == (str, 60, 2.5)
