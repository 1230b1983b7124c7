import operator
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import CALL, Call
from fleetmeter_core.price_book import PriceBook
from fleetmeter_core.quantities import rate_name
from fleetmeter_streams.check import check
from fleetmeter_streams.decode import decode
from fleetmeter_warehouse.costs import costs, partial_costs
from tests.support.books import call, ndjson, price, utc


def cost_both_ways(calls, prices):
    """The stream's costs, which must also be what the coordinator works out call by call."""
    book = PriceBook(msgspec.convert(prices, list[Price]))
    batch = decode([ndjson(*calls)])
    check(batch, utc("2027-01-01"))
    found = costs(batch.events[CALL], book).to_pylist()
    events, partial = msgspec.convert(calls, list[Call]), partial_costs(batch.events[CALL], book).to_pylist()
    assert found == [book.cost_of(event) for event in events]
    spent = [part if cost is None else cost for cost, part in zip(found, partial, strict=True)]
    assert spent == [book.spend_of(event) for event in events]
    return found


TOKENS = {"input_tokens": 1_000_000, "cached_tokens": 200_000, "cache_write_tokens": 100_000, "output_tokens": 10}
LONG_CONTEXT = price(per_million_input=1, tiers=[{"above_input_tokens": 200_000, "per_million_input": 2}])


@pytest.mark.parametrize(
    ("event", "prices", "cost"),
    [
        pytest.param(call(**TOKENS), [], "0", id="a local model is free until priced"),
        pytest.param(call(provider="openai"), [], None, id="a remote model has no cost until priced"),
        pytest.param(call(provider="vllm", locality="local"), [], "0", id="locality beats the provider's name"),
        pytest.param(call(provider="openai"), [price(provider="openai")], None, id="a record without rates"),
        pytest.param(call(provider="openai", outcome="refused"), [], "0", id="a refused call is free"),
        pytest.param(call(outcome="queue_timeout", **TOKENS), [price(per_million_input=1)], "0", id="so is a timeout"),
        pytest.param(call(sent_at="2026-12-01T09:59:57.499999Z"), [price(per_second="0.0004")], "0.0010000004"),
        pytest.param(call(**TOKENS), [price(per_million_input=3)], "3", id="cache tokens cost the input rate"),
        pytest.param(call(**TOKENS), [price(per_million_input=3, per_million_cached=0)], "2.4", id="or their own"),
        pytest.param(call(input_tokens=200_000), [LONG_CONTEXT], "0.2", id="at a tier's threshold"),
        pytest.param(call(input_tokens=200_001), [LONG_CONTEXT], "0.400002", id="above it"),
        pytest.param(call(output_tokens=10**12), [price(per_million_output=10**11)], 10**17, id="past 64 bits"),
        pytest.param(call(**TOKENS), [price(per_million_input=1, valid_from="2026-12-01T10:00:00Z")], "1"),
        pytest.param(call(**TOKENS), [price(per_million_input=1, valid_from="2026-12-01T10:00:00.000001Z")], "0"),
    ],
)
def test_cost(event, prices, cost):
    assert cost_both_ways([event], prices) == [cost and Decimal(cost)]


def test_the_most_specific_price_wins():
    scopes = [{}, {"node": "n"}, {"tenant": "t"}, {"tenant": "t", "node": "n"}, {"tenant": "u"}]
    prices = [price(per_million_output=rate, **scope) for rate, scope in enumerate(scopes, 1)]
    calls = [call(output_tokens=10**6, **scope) for scope in [*scopes[:4], {"tenant": "u", "node": "n"}]]
    assert cost_both_ways(calls, prices) == [1, 2, 3, 4, 5]


rates = st.decimals(0, 10**7, places=12) | st.decimals(0, 100, places=3)


@settings(max_examples=60)
@given(rates, rates, st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 10**10)), min_size=1, max_size=4))
def test_cost_is_the_exact_product_rounded_half_up_once(per_second, per_million, uses):
    end = utc("2026-12-01T10:00:00")
    calls = [call(sent_at=(end - timedelta(microseconds=us)).isoformat(), output_tokens=tokens) for us, tokens in uses]
    found = cost_both_ways(calls, [price(per_second=per_second, per_million_output=per_million)])
    exact = [(us * Fraction(per_second) + tokens * Fraction(per_million)) * 10**6 for us, tokens in uses]
    assert [Fraction(cost) * 10**12 for cost in found] == [int(picos + Fraction(1, 2)) for picos in exact]


def test_a_back_dated_price_reprices_stored_calls_in_its_own_commit(books):
    books.store(*(call(output_tokens=10**6, ended_at=f"2026-12-0{day}T10:00:00Z") for day in (1, 2, 3)))
    version = books.snapshot().version
    result = books.store(price(per_million_output="1.5", valid_from="2026-12-02T00:00:00Z"))
    assert (result.repriced_calls, result.cost_change, books.snapshot().version) == (2, 3, version + 1)
    assert books.rows("SELECT cost FROM calls ORDER BY ended_at") == [(0,), (Decimal("1.5"),), (Decimal("1.5"),)]


def test_of_two_prices_for_one_time_the_later_decision_holds_whichever_arrives_first(books):
    books.store(price(per_million_output=2, set_at="2026-12-05T00:00:00Z"), call(output_tokens=10**6))
    assert books.store(price(per_million_output=9, set_at="2026-12-04T00:00:00Z")).repriced_calls == 0
    assert books.rows("SELECT cost, per_million_output FROM calls, prices") == [(2, 2)]


def remote(**fields):
    return call(provider="cloud", **fields)


def layer(**fields):
    return price(provider="cloud", layered=True, **fields)


PLAIN = {"per_million_input": 1, "per_million_cached": "0.1", "per_million_output": 10}
MILLION_IN = {"input_tokens": 10**6}
SPEECH = {"per_million_input_audio": 30, "per_million_cached_audio": 3}


@pytest.mark.parametrize(
    ("event", "prices", "cost"),
    [
        pytest.param(remote(output_tokens=1), [layer(per_million_input=1)], None, id="output with no rate"),
        pytest.param(remote(**MILLION_IN, output_tokens=0), [layer(per_million_input=1)], "1", id="none of it"),
        pytest.param(remote(**MILLION_IN, service_tier="flex"), [layer(per_second=1)], "0", id="rented by the second"),
        pytest.param(
            call(**MILLION_IN, quantities={"input_audio_tokens": 5, "web_searches": 1}),
            [price(per_million_input=1, layered=True)],
            "1",
            id="a local call always has a cost",
        ),
        pytest.param(remote(**MILLION_IN, quantities={"input_image_tokens": 5}), [layer(**PLAIN)], "1", id="images"),
        pytest.param(remote(**MILLION_IN, quantities={"input_audio_tokens": 5}), [layer(**PLAIN)], None, id="audio"),
        pytest.param(
            remote(
                **MILLION_IN,
                cached_tokens=500_000,
                quantities={"input_audio_tokens": 400_000, "cached_audio_tokens": 100_000},
            ),
            [layer(**PLAIN, other_rates=SPEECH)],
            "9.54",
            id="0.2 text, 0.3 audio, 0.4 cached text and 0.1 cached audio",
        ),
        pytest.param(
            remote(**MILLION_IN, cached_tokens=800_000, quantities={"input_audio_tokens": 10**6}),
            [layer(**PLAIN, other_rates=SPEECH)],
            "6.08",
            id="cached audio is not charged twice",
        ),
        pytest.param(remote(**MILLION_IN, reported_cost="7.5"), [], "7.5", id="a reported cost"),
        pytest.param(remote(**MILLION_IN, reported_cost=7), [layer(**PLAIN, listed_in="list")], "7", id="beats a list"),
        pytest.param(remote(reported_cost=1, reported_currency="CHF"), [], None, id="with no exchange rate"),
        pytest.param(remote(reported_cost=0, reported_currency="CHF"), [], "0", id="which 0 does not need"),
        pytest.param(remote(**MILLION_IN, reported_cost=7), [layer(**PLAIN)], "1", id="but no price set by hand"),
        pytest.param(remote(reported_cost=10**11), [layer(**PLAIN)], 10**11, id="unless it is all there is"),
        pytest.param(
            remote(**MILLION_IN, summed_calls=2000, prompt_tokens_min=0),
            [layer(**PLAIN, other_rates={"per_thousand_calls": 1}, tiers=LONG_CONTEXT["tiers"])],
            "3",
            id="a sum of calls is no long prompt",
        ),
        pytest.param(
            remote(**MILLION_IN, summed_calls=0, prompt_tokens_min=200_001),
            [layer(**PLAIN, tiers=LONG_CONTEXT["tiers"])],
            "2",
            id="unless its source says so",
        ),
    ],
)
def test_cost_of_all_that_is_billed(event, prices, cost):
    assert cost_both_ways([event], prices) == [cost and Decimal(cost)]


MODELS = st.sampled_from(["smol", "smol-20260501", "big"])
AMOUNTS = st.decimals(0, 100, places=7)
FURTHER = ["cache_write_1h_tokens", "input_audio_tokens", "cached_audio_tokens", "output_image_tokens", "web_searches"]
OPTIONS = {"service_tier": st.sampled_from(["default", "flex"]), "region": st.just("us")}
TIER_RATES = st.fixed_dictionaries({}, optional={"per_million_input": AMOUNTS, "multiplier": AMOUNTS})
CONDITIONS = [{"service_tier": "flex"}, {"region": "us"}, {"hours": "22:00-10:00"}, {"above_input_tokens": 500}]
any_price = st.fixed_dictionaries(
    {"provider": st.just("cloud"), "model": MODELS, "layered": st.booleans(), "per_million_input": AMOUNTS},
    optional={
        "tenant": st.just("acme"),
        "valid_from": st.just("2026-12-01T10:00:00Z"),
        "listed_in": st.just("list"),
        "per_million_output": AMOUNTS,
        "other_rates": st.just(dict.fromkeys(map(rate_name, FURTHER), "1.5")),
        "tiers": st.lists(st.builds(operator.or_, st.sampled_from(CONDITIONS), TIER_RATES), max_size=3),
    },
)
any_call = st.fixed_dictionaries(
    {"model": MODELS, "input_tokens": st.integers(100, 1000), "cached_tokens": st.integers(0, 100)},
    optional={
        **OPTIONS,
        **dict.fromkeys(("served_model", "advisor_model", "requested_model"), MODELS),
        "tenant": st.just("globex"),
        "ended_at": st.just("2026-12-01T09:59:59Z"),
        "locality": st.just("local"),
        "outcome": st.sampled_from(["error", "refused"]),
        "output_tokens": st.integers(0, 10**12),
        "reported_cost": AMOUNTS,
        "summed_calls": st.integers(0, 3),
        "quantities": st.dictionaries(
            st.sampled_from([*FURTHER, "odd", "advisor_input_tokens", "advisor_odd"]), st.integers(0, 1000), max_size=2
        ),
    },
)


@settings(max_examples=100)
@given(st.lists(any_call, min_size=1, max_size=6), st.lists(any_price, min_size=1, max_size=4))
def test_a_batch_costs_what_its_calls_do_one_by_one(calls, prices):
    found = cost_both_ways([remote(**fields) for fields in calls], [price(**fields) for fields in prices])
    assert all(cost is None or cost >= 0 for cost in found)


@pytest.mark.parametrize("amount", ["-1", "NaN", "1e12"])
def test_a_reported_cost_that_is_no_amount_is_rejected(books, amount):
    assert books.store(remote(reported_cost=amount), remote(reported_cost="1e-20")).stored == 1
    assert "reported_cost must be 0 or more" in books.rejects()[0][0]


@pytest.mark.parametrize(
    ("hours", "dear_days"),
    [("Mon-Fri 01:00-04:00", [1, 2, 3, 4, 7]), ("Sun 00:00-00:00", [6]), ("Sun-Wed 22:00-03:00", [1, 2, 3, 7])],
)
def test_hours_hold_on_the_days_on_which_they_start(hours, dear_days):
    """The first of this month is a Tuesday."""
    calls = [call(ended_at=f"2026-12-0{day}T02:00:00Z", input_tokens=10**6) for day in range(1, 8)]
    found = cost_both_ways(calls, [price(per_million_input=1, tiers=[{"hours": hours, "multiplier": 2}])])
    assert found == [2 if day in dear_days else 1 for day in range(1, 8)]
