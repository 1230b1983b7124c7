from decimal import Decimal

import pytest

from tests.support.books import call, ndjson, price

MILLION = 1_000_000
CHANGES = ("volume", "mix", "rate", "adjustments", "corrections")
PRICES = (
    price(model="small", per_million_input="1", per_million_cached="0.1", per_million_output="4"),
    price(model="large", per_million_input="5"),
)


def used(month, model="small", tenant="acme", **millions):
    tokens = {f"{kind}_tokens": count * MILLION for kind, count in millions.items()}
    return call(ended_at=f"2026-{month}-15T10:00:00Z", model=model, tenant=tenant, **tokens)


def store(cli, *events):
    cli.write("events.ndjson", ndjson(*events))
    cli("import events.ndjson")


def changes(row):
    assert sum(Decimal(row[name]) for name in ("month_before", *CHANGES)) == Decimal(row["amount_due"])
    return {name: Decimal(row[name]) for name in CHANGES if Decimal(row[name])}


DEARER = price(model="small", per_million_input="1.5", valid_from="2026-11-01T00:00:00Z")


@pytest.mark.parametrize(
    ("november", "expected"),
    [
        pytest.param([used(11, input=150)], {"volume": 50}, id="more of the same"),
        pytest.param([used(11, input=60), used(11, "large", input=40)], {"mix": 160}, id="a dearer model"),
        pytest.param([used(11, input=100, cached=50)], {"mix": -45}, id="cache hits are no change of rate"),
        pytest.param([used(11, input=100), DEARER], {"rate": 50}, id="a new price"),
        pytest.param(
            [used(11, input=120), used(11, "large", input=80), DEARER],
            {"volume": 100, "mix": 320, "rate": 60},
            id="all three",
        ),
        pytest.param([used(11, input=100), used(11, tenant="new", input=7)], {"volume": 7}, id="a new tenant"),
        pytest.param([], {"volume": -100}, id="a tenant that left"),
    ],
)
def test_a_change_worked_out_by_hand(cli, november, expected):
    store(cli, *PRICES, used(10, input=100), *november)
    [row] = cli.rows("explain --month 2026-11 --by provider")
    assert changes(row) == expected


def test_it_ties_to_the_statements_with_markups_credits_and_corrections(cli):
    store(cli, *PRICES, used(10, input=100), used(11, input=100))
    cli("close 2026-10 --force")
    store(cli, used(10, input=3))
    cli("tenant acme --markup 10 --from 2026-11-01")
    cli("adjust --month 2026-11 --tenant acme --amount -20 --reason outage")
    [row] = cli.rows("explain --month 2026-11")
    assert changes(row) == {"rate": 10, "adjustments": -20, "corrections": 3}
    assert Decimal(row["amount_due"]) == sum(Decimal(line["amount_due"]) for line in cli.rows("export --month 2026-11"))
    assert "2026-11 is at 93.00 USD, -7.00 on the month before." in cli("explain --month 2026-11")


def test_gpu_cost_and_reported_cost_have_a_rate_for_each_token(cli):
    cli("node gpu-1 --per-gpu-hour 6 --from 2026-10-01")
    local = [
        used(10, input=2) | {"sent_at": "2026-10-15T09:00:00Z"},
        used(11, input=4) | {"sent_at": "2026-11-15T09:00:00Z"},
    ]
    remote = {"provider": "openrouter", "tenant": "globex"}
    store(
        cli,
        *local,
        used(10, input=1) | remote | {"reported_cost": "2"},
        used(11, input=3) | remote | {"reported_cost": "9"},
    )
    rows = {row["tenant"]: changes(row) for row in cli.rows("explain --month 2026-11")}
    assert rows == {"acme": {"volume": 6, "rate": -6}, "globex": {"volume": 4, "rate": 3}}
