"""The coordinator's sums, with time passed in."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetmeter_control.coordinator.balances import Balances, LedgerCheck
from fleetmeter_control.coordinator.journal import ReservationJournal
from fleetmeter_core.budgets import Account, period_of
from fleetmeter_core.coordination import Reservation, TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_core.worst_case import worst_case_picos
from tests.support.books import call, price

NOW = datetime.now(UTC)
BUDGET = SpendLimit("acme", None, "total", Decimal(1))
# A token costs one pico.
BOOK = PriceBook([msgspec.convert(price(per_million_output="0.000001"), Price)])


def balances(journal):
    return Balances(journal, ZoneInfo("UTC"), lease_s=30, now=0)


def check(sought=(), ledger=()):
    booked = {period_of(BUDGET, NOW.date()): len(ledger)}
    return LedgerCheck({Account("acme")}, booked, BOOK, set(sought), set(sought) & set(ledger), ZoneInfo("UTC"))


def settled_in(coordinator):
    return coordinator.sought(lambda proxy: True, only_unsure=False).settled


def test_a_live_proxys_reservation_lapses_unless_renewed_and_a_late_renewal_cannot_reopen_a_settled_one():
    coordinator = balances(ReservationJournal({}))
    coordinator.apply(check())
    kept, dropped = Reservation(id="kept", tenant="acme", picos=5), Reservation(id="dropped", tenant="acme", picos=7)
    coordinator.reserve([kept, dropped], "proxy", now=0)
    coordinator.reserve([kept], "proxy", now=20)
    coordinator.expire(31, {"proxy"}.__contains__, ledger_is_current=True)
    assert coordinator.of(BUDGET, NOW.date()) == (0, 0, 5, 0)
    coordinator.settle({"kept": None})
    coordinator.reserve([kept], "proxy", now=32)
    assert coordinator.of(BUDGET, NOW.date()) == (0, 0, 0, 0)


def test_a_dead_proxys_reservation_counts_until_its_successors_spool_has_reached_the_ledger():
    coordinator, is_live = balances(ReservationJournal({})), {"entry"}.__contains__
    coordinator.apply(check())
    coordinator.reserve([Reservation(id="forwarded", tenant="acme", picos=5)], "entry", now=0)
    coordinator.hand_over({"forwarded": "killed"})
    coordinator.expire(3600, is_live, ledger_is_current=True)
    assert coordinator.of(BUDGET, NOW.date()) == (0, 0, 0, 5)
    daily = SpendLimit("acme", None, "day", Decimal(1))
    assert coordinator.of(daily, NOW.date() + timedelta(days=2)) == (0, 0, 0, 0)
    coordinator.disown("killed", now=3600)
    coordinator.expire(3631, is_live, ledger_is_current=False)
    assert coordinator.of(BUDGET, NOW.date()) == (0, 0, 0, 5)
    coordinator.expire(3662, is_live, ledger_is_current=True)
    assert coordinator.of(BUDGET, NOW.date()) == (0, 0, 0, 0)


@given(st.lists(st.tuples(st.sampled_from(["settle", "book", "look", "apply", "crash"]), st.sampled_from("abc"))))
def test_each_call_counts_once_whatever_the_order_of_settling_booking_checking_and_crashing(steps):
    journal = ReservationJournal({})
    coordinator = balances(journal)
    coordinator.apply(check())
    coordinator.reserve([Reservation(id=name, tenant="acme", picos=1) for name in "abc"], "proxy", now=0)
    ledger, settled, looked = set(), set(), None
    for step, name in steps:
        if step == "settle":
            coordinator.settle({name: msgspec.convert(call(id=name, output_tokens=1, ended_at=NOW), Call)})
            settled.add(name)
        elif step == "book":
            ledger.add(name)
        elif step == "look":
            looked = check(settled_in(coordinator), ledger)
        elif step == "apply" and looked:
            coordinator.apply(looked)
            looked = None
        elif step == "crash":
            coordinator, looked = balances(journal), None
            coordinator.apply(check(settled_in(coordinator), ledger))
        balance = coordinator.of(BUDGET, NOW.date())
        assert balance.spent <= len(ledger | settled), "a call could be refused with money left"
        assert sum(balance) >= 3, "a call is counted nowhere"
    coordinator.apply(check(settled_in(coordinator), ledger))
    assert coordinator.of(BUDGET, NOW.date()) == (len(ledger | settled), 0, 3 - len(settled), 0)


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
