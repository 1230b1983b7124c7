"""The real limiters of three proxies and a coordinator, with no network and no waiting."""

import heapq
import random
from collections import Counter
from itertools import count

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fleetmeter_control.fleet_limiter import FleetLimiter
from fleetmeter_core.minute_window import MinuteWindow
from fleetmeter_core.permits import Permit, PermitRequest
from fleetmeter_core.policy import Limits, Policy
from fleetmeter_producers.proxy.admission.permit_book import PermitBook


class SimulatedFleet:
    def __init__(self, key=None, **limits):
        self.policy = Policy(limits_by_tenant={"acme": Limits(**limits)}, limits_by_key={"k": key} if key else {})
        self.coordinator = FleetLimiter()
        self.proxies = [PermitBook() for _ in range(3)]
        self.now = 1000.0
        self.lose_replies = False
        self._ids = count()
        self._due = []
        self._at(self.now, self._tick)
        self.pass_time(1)

    def exchange(self, proxy, *asked):
        request = proxy.compose(list(asked), self.now, with_running=not asked)
        sent = msgspec.json.decode(msgspec.json.encode(request), type=PermitRequest)
        reply = self.coordinator and self.coordinator.answer(sent, self.policy, self.now)
        return proxy.apply(request, None if self.lose_replies else reply, self.policy, self.now)

    def call(self, proxy=0, *, takes_s=0.5, tokens=(10, 5), key_id=None):
        """The denial, if there is one."""
        proxy = self.proxies[proxy]
        permit = Permit(id=str(next(self._ids)), tenant="acme", key_id=key_id, input_tokens=tokens[0])

        def end():
            proxy.update(replace(permit, ended=True, counted=True, output_tokens=tokens[1]), self.policy, self.now)
            if proxy in self.proxies and not proxy.alone:
                self.exchange(proxy)

        if proxy.alone:
            denial = proxy.decide(permit, self.policy, self.now)
        else:
            denial = self.exchange(proxy, permit).get(permit.id)
        if denial is None:
            self._at(self.now + takes_s, end)
        return denial

    def offer(self, per_minute, seconds, *, proxies=(0, 1, 2), **call):
        """When each call that was let in began."""
        chance, served = random.Random(1), []
        for _ in range(round(per_minute * seconds / 60)):
            if self.call(chance.choice(proxies), **call) is None:
                served.append(self.now)
            self.pass_time(60 / per_minute)
        return served

    def pass_time(self, seconds):
        until = self.now + seconds
        while self._due[0][0] <= until:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = until

    def _at(self, time, action):
        heapq.heappush(self._due, (time, next(self._ids), action))

    def _tick(self):
        for proxy in self.proxies:
            self.exchange(proxy)
        self._at(self.now + 0.5, self._tick)


def most_in_a_minute(times):
    return max(sum(first <= time < first + 59.9 for time in times) for first in times)


def test_a_tenant_at_ten_times_its_requests_gets_exactly_its_limit_in_every_minute():
    served = SimulatedFleet(rpm=100).offer(1000, 180)
    assert (len(served), most_in_a_minute(served)) == (300, 100)


@pytest.mark.parametrize(
    ("tokens", "takes_s"),
    [
        pytest.param((900, 100), 1, id="long prompts"),
        pytest.param((10, 990), 1, id="long replies"),
        pytest.param((10, 990), 20, id="long replies that are slow to show it"),
        pytest.param((10, 990), 90, id="replies of over a minute"),
    ],
)
def test_a_tenant_at_ten_times_its_tokens_gets_within_5_percent_of_its_limit(tokens, takes_s):
    served = SimulatedFleet(tpm=30_000).offer(300, 900, tokens=tokens, takes_s=takes_s)
    assert len(served) * sum(tokens) == pytest.approx(15 * 30_000, rel=0.05)


def test_a_tenant_at_ten_times_its_calls_at_once_keeps_that_many_running():
    served = SimulatedFleet(concurrency=5).offer(1500, 60, takes_s=2)
    assert len(served) == pytest.approx(5 * 60 / 2, rel=0.05)
    assert max(sum(time <= start < time + 1.999 for time in served) for start in served) == 5


def test_a_tenant_within_its_limits_is_never_refused_even_at_once_or_while_the_coordinator_is_away():
    fleet = SimulatedFleet(rpm=60, tpm=20_000)
    assert [fleet.call() for _ in range(60)] == [None] * 60
    fleet.pass_time(60)
    assert len(fleet.offer(60, 120, proxies=[0])) == 120
    fleet.coordinator = None
    assert len(fleet.offer(60, 120, proxies=[0])) == 120


@pytest.mark.parametrize("limit", [{"rpm": 600}, {"tpm": 600 * 15}])
def test_a_minutes_calls_at_once_are_all_served_and_start_spread_out(limit):
    fleet = SimulatedFleet(**limit)
    fleet.call()
    fleet.pass_time(121)
    assert not any(fleet.call(number % 3) for number in range(600))
    delays_s = sorted(grant.delay_s for proxy in fleet.proxies for grant in proxy.limiter.grants.values())
    assert delays_s == pytest.approx([0] * 60 + [number / 20 for number in range(540)], abs=1e-6)


def test_a_large_prompt_does_not_delay_the_next_call():
    fleet = SimulatedFleet(tpm=100_000)
    assert not any([fleet.call(tokens=(90_000, 5)), fleet.call()])
    assert [grant.delay_s for grant in fleet.proxies[0].limiter.grants.values()] == [0, 0]


def test_a_call_is_let_in_when_its_denial_said_and_no_sooner():
    fleet = SimulatedFleet(tpm=1000)
    fleet.call(tokens=(10, 2490))
    fleet.pass_time(10)
    denial = fleet.call(1)
    assert (denial.kind, denial.wait_s, denial.tokens) == ("tpm", pytest.approx(110), (1000, 0, pytest.approx(170)))
    fleet.pass_time(109.9)
    assert fleet.call(2)
    fleet.pass_time(0.2)
    assert not fleet.call(2)


def test_a_key_and_its_tenant_both_hold_and_a_denied_call_uses_up_neither():
    fleet = SimulatedFleet(rpm=5, key=Limits(rpm=2))
    denials = [fleet.call(number % 3, key_id="k") for number in range(9)] + [fleet.call() for _ in range(4)]
    assert Counter(denial and denial.subject for denial in denials) == {None: 5, "Key k": 7, "Tenant acme": 1}


@pytest.mark.parametrize("away_s", [0, 3, 20, 130])
def test_the_limit_holds_through_an_absence_and_a_takeover(away_s):
    fleet = SimulatedFleet(rpm=90)
    served = fleet.offer(900, 50)
    fleet.coordinator = None
    served += fleet.offer(900, away_s)
    fleet.coordinator = FleetLimiter()
    served += fleet.offer(900, 250 - away_s)
    assert len(served) == pytest.approx(450, rel=0.05)
    assert most_in_a_minute(served) <= 90 * 1.1


def test_a_new_coordinator_learns_of_running_calls_and_of_tokens():
    fleet = SimulatedFleet(concurrency=2, tpm=1000)
    assert not any([fleet.call(0, takes_s=100), fleet.call(1, takes_s=10, tokens=(100, 900))])
    fleet.coordinator = FleetLimiter()
    fleet.pass_time(3)
    assert fleet.call(2).kind == "concurrency"
    fleet.pass_time(10)
    fleet.coordinator = FleetLimiter()
    fleet.pass_time(3)
    assert fleet.call(2).kind == "tpm"


def test_a_killed_proxy_gives_up_its_places():
    fleet = SimulatedFleet(concurrency=1)
    assert not fleet.call(2, takes_s=1000)
    del fleet.proxies[2]
    assert fleet.call()
    fleet.pass_time(5)
    assert not fleet.call()


def test_a_grant_whose_reply_was_lost_keeps_no_place():
    fleet = SimulatedFleet(concurrency=3)
    assert not fleet.call(takes_s=1000)
    fleet.pass_time(61)
    fleet.lose_replies = True
    assert fleet.call().kind == "concurrency"
    fleet.lose_replies = False
    fleet.pass_time(1)
    assert [bool(fleet.call(1)) for _ in range(3)] == [False, False, True]


def test_nothing_is_kept_of_calls_that_are_long_over():
    fleet = SimulatedFleet(rpm=100)
    fleet.offer(200, 30)
    fleet.pass_time(62)
    assert not any(
        limiter.grants for limiter in (fleet.coordinator._limiter, *(each.limiter for each in fleet.proxies))
    )


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 400)), min_size=1, max_size=15), st.integers(0, 99))
def test_a_window_is_down_to_a_level_when_it_said_and_no_sooner(steps, level):
    window, now = MinuteWindow(), 0.05
    window.limit = 100
    for tenths, amount in steps:
        now += tenths / 10
        window.add(amount, now, now)
    if wait_s := window.wait_s(level, now):
        assert window.used(now + wait_s - 0.01) > level
    assert window.used(now + wait_s + 0.01) <= level
