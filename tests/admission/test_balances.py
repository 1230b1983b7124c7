"""The coordinator's sums, with time passed in."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetmeter_control.coordinator.balances import Balances, LedgerCheck
from fleetmeter_control.coordinator.journal import ReservationJournal
from fleetmeter_core.budgets import Account, period_of, worst_case_picos
from fleetmeter_core.coordination import Reservation, TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_producers.proxy.admission.token_bound import token_bound_of
from fleetmeter_producers.wire.formats import FORMATS
from tests.support.books import call, price

NOW = datetime.now(UTC)
BUDGET = SpendLimit("acme", None, "total", Decimal(1))
# A token costs one pico.
BOOK = PriceBook([msgspec.convert(price(per_million_output="0.000001"), Price)])


def balances(journal):
    return Balances(journal, ZoneInfo("UTC"), lease_s=30, now=0)


def check(sought=(), ledger=()):
    booked = {period_of(BUDGET, NOW.date()): len(ledger)}
    return LedgerCheck({Account("acme", None)}, booked, BOOK, set(sought), set(sought) & set(ledger), ZoneInfo("UTC"))


def test_a_reservation_lapses_unless_renewed_and_a_late_renewal_cannot_reopen_a_settled_one():
    coordinator = balances(ReservationJournal(None))
    coordinator.apply(check())
    kept, dropped = Reservation(id="kept", tenant="acme", picos=5), Reservation(id="dropped", tenant="acme", picos=7)
    coordinator.reserve([kept, dropped], now=0)
    coordinator.reserve([kept], now=20)
    coordinator.expire(now=31)
    assert coordinator.of(BUDGET, NOW.date()).reserved == 5
    coordinator.settle({"kept": None})
    coordinator.reserve([kept], now=32)
    assert coordinator.of(BUDGET, NOW.date()).reserved == 0


@given(st.lists(st.tuples(st.sampled_from(["settle", "book", "look", "apply", "crash"]), st.sampled_from("abc"))))
def test_each_call_counts_once_whatever_the_order_of_settling_booking_checking_and_crashing(steps):
    journal = ReservationJournal(None)
    coordinator = balances(journal)
    coordinator.apply(check())
    coordinator.reserve([Reservation(id=name, tenant="acme", picos=1) for name in "abc"], now=0)
    ledger, settled, looked = set(), set(), None
    for step, name in steps:
        if step == "settle":
            coordinator.settle({name: msgspec.convert(call(id=name, output_tokens=1, ended_at=NOW), Call)})
            settled.add(name)
        elif step == "book":
            ledger.add(name)
        elif step == "look":
            looked = check(coordinator.settled_calls(only_unsure=False), ledger)
        elif step == "apply" and looked:
            coordinator.apply(looked)
            looked = None
        elif step == "crash":
            coordinator, looked = balances(journal), None
            coordinator.apply(check(coordinator.settled_calls(only_unsure=False), ledger))
        balance = coordinator.of(BUDGET, NOW.date())
        assert balance.spent <= len(ledger | settled), "a call could be refused with money left"
        assert sum(balance) >= 3, "a call is counted nowhere"
    coordinator.apply(check(coordinator.settled_calls(only_unsure=False), ledger))
    assert coordinator.of(BUDGET, NOW.date()) == (len(ledger | settled), 0, 3 - len(settled))


def token_bound(body, path="/v1/chat/completions"):
    return token_bound_of(json.dumps(body).encode(), generates=FORMATS[path].generates)


@pytest.mark.parametrize(
    ("body", "path", "output_tokens", "replies"),
    [
        ({"max_tokens": 7}, "/v1/messages", 7, 1),
        ({"max_output_tokens": 7}, "/v1/responses", 7, 1),
        ({"max_tokens": 7, "max_completion_tokens": 9}, "/v1/chat/completions", 9, 1),
        ({"max_tokens": 7, "n_predict": -1}, "/v1/chat/completions", None, 1),
        ({"options": {"num_predict": 7}}, "/api/chat", 7, 1),
        ({"n": 3}, "/v1/chat/completions", None, 3),
        ({"max_tokens": 7, "prompt": ["a", "b"], "n": 2, "best_of": 5}, "/v1/completions", 7, 10),
        ({"max_tokens": 7, "prompt": [1, 2, 3]}, "/v1/completions", 7, 1),
        ({"input": "a"}, "/v1/embeddings", 0, 1),
    ],
)
def test_the_most_that_a_request_can_generate(body, path, output_tokens, replies):
    found = token_bound(body, path)
    assert (found.output_tokens, found.replies) == (output_tokens, replies)


def test_a_prompt_is_bounded_by_its_body_unless_the_server_adds_to_it():
    assert 1000 < token_bound({"messages": [{"role": "user", "content": "x" * 1000}]}).input_tokens < 1200
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    assert token_bound({"messages": [{"role": "user", "content": [picture]}]}).input_tokens is None
    assert token_bound({"previous_response_id": "resp_1"}, "/v1/responses").input_tokens is None
    assert token_bound({"tools": [{"type": "advisor_20260301"}]}, "/v1/messages").input_tokens is None


@pytest.mark.parametrize(
    ("prices", "output_tokens", "worst"),
    [
        pytest.param([{"per_second": "0.01"}], 100, "6", id="the time limit"),
        pytest.param([{"per_million_output": "10"}], None, "0.08", id="the context window without max_tokens"),
        pytest.param(
            [{"per_million_input": "4", "per_million_cache_write": "5"}], 0, "0.005", id="all written to cache"
        ),
        pytest.param(
            [{"per_million_input": "1", "tiers": [{"above_input_tokens": 999, "per_million_input": "2"}]}],
            0,
            "0.002",
            id="the dearest tier in reach",
        ),
        pytest.param(
            [
                {"per_second": "0.01"},
                {"per_second": "0.02", "tenant": "acme", "valid_from": NOW + timedelta(minutes=5)},
            ],
            0,
            "12",
            id="a rise before the call must end",
        ),
        pytest.param([], 100, "0", id="a local model with no price"),
    ],
)
def test_a_reservation_is_the_worst_case(prices, output_tokens, worst):
    book = PriceBook(msgspec.convert(price(**fields), Price) for fields in prices)
    names = {"upstream": "llama", "node": "gpu-1", "provider": "local", "model": "smol"}
    deployment = Deployment(**names, formats=frozenset(), queue_timeout_s=60, call_timeout_s=600)
    asked = TokenBound(input_tokens=1000, output_tokens=output_tokens)
    assert from_picos(worst_case_picos(book, "acme", deployment, asked, context_window=8000, now=NOW)) == Decimal(worst)
