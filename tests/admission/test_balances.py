"""The edge's sums, with time passed in."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetmeter_control.coordinator.balances import Audit, Balances
from fleetmeter_control.coordinator.journal import Journal
from fleetmeter_core.budgets import Account, line_of, worst_case_picos
from fleetmeter_core.coordination import Extent, Hold
from fleetmeter_core.deployments import Offer
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_producers.proxy.admission.token_bound import extent_of
from fleetmeter_producers.wire.formats import FORMATS
from tests.support.books import call, price

NOW = datetime.now(UTC)
BUDGET = Budget(tenant="acme", limit=Decimal(1))
# A token costs one pico.
BOOK = PriceBook([msgspec.convert(price(per_million_output="0.000001"), Price)])


def balances(journal):
    return Balances(journal, ZoneInfo("UTC"), lease_s=30, now=0)


def audit(sought=(), ledger=()):
    booked = {line_of(BUDGET, NOW.date()): len(ledger)}
    return Audit({Account("acme", None)}, booked, BOOK, set(sought), set(sought) & set(ledger))


def test_a_hold_lapses_unless_renewed_and_a_late_renewal_cannot_reopen_a_settled_one():
    edge = balances(Journal(None))
    edge.apply(audit())
    kept, dropped = Hold(id="kept", tenant="acme", picos=5), Hold(id="dropped", tenant="acme", picos=7)
    edge.hold([kept, dropped], now=0)
    edge.hold([kept], now=20)
    edge.expire(now=31)
    assert edge.of(BUDGET, NOW.date()).held == 5
    edge.settle({"kept": None})
    edge.hold([kept], now=32)
    assert edge.of(BUDGET, NOW.date()).held == 0


@given(st.lists(st.tuples(st.sampled_from(["settle", "book", "look", "apply", "crash"]), st.sampled_from("abc"))))
def test_each_call_counts_once_whatever_the_order_of_settling_booking_auditing_and_crashing(steps):
    journal = Journal(None)
    edge = balances(journal)
    edge.apply(audit())
    edge.hold([Hold(id=name, tenant="acme", picos=1) for name in "abc"], now=0)
    ledger, settled, looked = set(), set(), None
    for step, name in steps:
        if step == "settle":
            edge.settle({name: msgspec.convert(call(id=name, output_tokens=1, ended_at=NOW), Call)})
            settled.add(name)
        elif step == "book":
            ledger.add(name)
        elif step == "look":
            looked = audit(edge.settled_calls(only_unsure=False), ledger)
        elif step == "apply" and looked:
            edge.apply(looked)
            looked = None
        elif step == "crash":
            edge, looked = balances(journal), None
            edge.apply(audit(edge.settled_calls(only_unsure=False), ledger))
        balance = edge.of(BUDGET, NOW.date())
        assert balance.spent <= len(ledger | settled), "a call could be refused with money left"
        assert sum(balance) >= 3, "a call is counted nowhere"
    edge.apply(audit(edge.settled_calls(only_unsure=False), ledger))
    assert edge.of(BUDGET, NOW.date()) == (len(ledger | settled), 0, 3 - len(settled))


def extent(body, path="/v1/chat/completions"):
    return extent_of(json.dumps(body).encode(), generates=FORMATS[path].generates)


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
    found = extent(body, path)
    assert (found.output_tokens, found.replies) == (output_tokens, replies)


def test_a_prompt_is_bounded_by_its_body_unless_the_server_adds_to_it():
    assert 1000 < extent({"messages": [{"role": "user", "content": "x" * 1000}]}).input_tokens < 1200
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    assert extent({"messages": [{"role": "user", "content": [picture]}]}).input_tokens is None
    assert extent({"previous_response_id": "resp_1"}, "/v1/responses").input_tokens is None
    assert extent({"tools": [{"type": "advisor_20260301"}]}, "/v1/messages").input_tokens is None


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
def test_a_hold_is_the_worst_case(prices, output_tokens, worst):
    book = PriceBook(msgspec.convert(price(**fields), Price) for fields in prices)
    names = {"upstream": "llama", "node": "gpu-1", "provider": "local", "model": "smol"}
    offer = Offer(**names, formats=frozenset(), queue_timeout_s=60, call_timeout_s=600)
    asked = Extent(input_tokens=1000, output_tokens=output_tokens)
    assert from_picos(worst_case_picos(book, "acme", offer, asked, context_window=8000, now=NOW)) == Decimal(worst)
