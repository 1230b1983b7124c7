import pytest

PRICE = {"provider": "cloud", "model": "big"}
INPUT = {"rates": {"per_million_input": "1"}}


@pytest.fixture(scope="module")
def finance(admin):
    return admin.new(role="finance")


@pytest.mark.parametrize(
    ("route", "fields", "start"),
    [
        ("POST /v1/prices", PRICE | {"rates": {"per_million_inptu": "1"}}, "rates: per_million_inptu is not a rate"),
        ("POST /v1/prices", PRICE | {"rates": {"per_thousand_input": "1"}}, "rates: per_thousand_input is not a rate"),
        ("POST /v1/prices", PRICE | {"rates": {"per_million_input": "-1"}}, "per_million_input: it must be 0 or more"),
        ("POST /v1/prices", PRICE | INPUT | {"hours": "9-17"}, "hours: it must be such as"),
        ("PUT /v1/fx/chf", {"rate": "1"}, "currency: it must be a code such as CHF"),
        ("PUT /v1/node-costs/n", {"per_month": "1", "from": "2026-12-05", "until": "2026-12-01"}, "until: "),
    ],
)
def test_a_wrong_field_is_named(finance, route, fields, start):
    assert finance(route, 422, **fields).startswith(start)


def test_a_price_is_answered_as_it_was_stored(finance):
    finance("POST /v1/prices", **PRICE, rates={"per_million_input": "0.0000001", "per_thousand_map_lookups": "2"})
    [stored] = finance("POST /v1/prices", **PRICE, service_tier="Priority", multiplier="2")["effect"]["records"]
    assert (stored["actor"], stored["per_million_input"]) == (finance.id, "0.0000001")
    assert stored["tiers"] == [{"service_tier": "priority", "multiplier": "2"}]


@pytest.mark.parametrize(("currency", "fields"), [("CHF", {}), ("GBP", {"from": "2026-12-15"})])
def test_a_withdrawal_that_is_sent_again_leaves_the_rate_before(finance, currency, fields):
    finance(f"PUT /v1/fx/{currency}", rate="1.12", **{"from": "2026-01-01"})
    finance(f"PUT /v1/fx/{currency}", rate="1.15", **{"from": "2026-12-01"})
    assert [finance(f"DELETE /v1/fx/{currency}", **fields)["changed"] for _ in range(2)] == [True, False]
    assert [row["rate"] for row in finance("GET /v1/fx", currency=currency)] == ["1.12"]
    assert finance(f"DELETE /v1/fx/{currency}", **{"from": "2026-01-01"})["rates"] == []


@pytest.mark.parametrize("cost", [{"per_month": "1800"}, {"purchase_price": "240000", "lifetime": "3y"}])
def test_a_nodes_cost_from_now_on_is_recorded_once(finance, cost):
    first, again = (finance(f"PUT /v1/node-costs/{next(iter(cost))}", gpus=8, **cost) for _ in range(2))
    assert (again["changed"], again["costs"]) == (False, first["costs"])
