from decimal import Decimal

import msgspec
import pytest

from fleetmeter_core.coordination import TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.prices import Price
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_core.worst_case import worst_case_picos
from tests.support.books import price, utc

CLOUD = {"provider": "cloud", "layered": True}
BIG = price(
    **CLOUD,
    model="big",
    per_million_input=1,
    per_million_output=10,
    other_rates={"per_million_cache_write_1h": 2, "per_million_output_audio": 60, "per_thousand_web_searches": 10},
    tiers=[
        {"service_tier": "priority", "multiplier": 2},
        {"service_tier": "flex", "multiplier": "0.5"},
        {"region": "us", "multiplier": "1.1"},
        {"hours": "23:30-02:00", "per_million_output": 30},
    ],
)
OTHERS = [
    price(**CLOUD, model="wise", per_million_input=5, per_million_output=0),
    price(**CLOUD, model="ear", other_rates={"per_thousand_audio_seconds": "0.1"}),
    price(**CLOUD, model="eu-prod", same_as="big"),
]
BOOK = PriceBook(msgspec.convert([BIG, *OTHERS], list[Price]))


def worst(model="big", at="12:00", **options):
    names = {"upstream": "u", "node": "n", "provider": "cloud", "model": model, "credential": "key"}
    deployment = Deployment(**names, formats=frozenset(), queue_timeout_s=60, call_timeout_s=600)
    asked = TokenBound(input_tokens=10**6, output_tokens=10**5, **options)
    picos = worst_case_picos(BOOK, "acme", deployment, asked, context_window=None, now=utc(f"2026-12-01T{at}"))
    return None if picos is None else from_picos(picos)


@pytest.mark.parametrize(
    ("asked", "cost"),
    [
        ({}, "2"),
        ({"model": "big-2026-05-01"}, "2"),
        ({"model": "eu-prod"}, "2"),
        ({"service_tier": "priority"}, "4"),
        ({"service_tier": "auto"}, "4"),
        pytest.param({"service_tier": "flex"}, "2", id="a cheap tier may be served as the standard one"),
        ({"service_tier": "priority", "region": "us"}, "4.4"),
        ({"quantities": {"cache_write_1h_tokens": None}}, "3"),
        ({"quantities": {"output_audio_tokens": None}}, "7"),
        ({"quantities": {"web_searches": 5}}, "7.05"),
        ({"quantities": {"web_searches": None}}, "12"),
        ({"advisor_model": "wise", "quantities": {"advisor_calls": 2}}, "15"),
        ({"advisor_model": "wise", "other_advisors": ["nonesuch"]}, None),
        pytest.param({"at": "23:20"}, "4", id="dear hours begin before the call must end"),
        pytest.param({"at": "23:18"}, "2", id="they begin later"),
        pytest.param({"model": "ear"}, "1.08", id="three hours of audio"),
        ({"service_tier": "turbo"}, None),
        ({"region": "eu"}, None),
        ({"quantities": {"file_searches": 1}}, None),
        ({"advisor_model": "nonesuch"}, None),
    ],
    ids=str,
)
def test_a_reservation_takes_the_dearest_rate_that_the_request_can_choose(asked, cost):
    assert worst(**asked) == (cost and Decimal(cost))
