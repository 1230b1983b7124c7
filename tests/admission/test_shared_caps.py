import asyncio
from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from fleetmeter_control.coordinator.fleet import Addresses, Fleet
from fleetmeter_control.coordinator.shares import split
from fleetmeter_core.aimd import Cap
from fleetmeter_core.coordination import Demand, Heartbeat
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_producers.proxy.admission import heartbeats
from fleetmeter_warehouse.caps import Standing
from tests.support.fleets import remote, statuses
from tests.support.proxies import chat_reply, eventually

HERE = Addresses("127.0.0.1", "127.0.0.1")


@given(st.integers(1, 40), st.dictionaries(st.sampled_from("abcde"), st.integers(0, 30), min_size=1))
def test_a_split_wastes_nothing_and_starves_nobody(cap, wanted):
    rounds = [split(cap, wanted, turn=turn) for turn in range(len(wanted))]
    for parts in rounds:
        assert sum(parts.values()) == cap
        assert sum(min(parts[name], wanted[name]) for name in wanted) == min(cap, sum(wanted.values()))
        assert all(parts[name] >= min(wanted[name], cap // len(wanted)) for name in wanted)
    assert all(any(parts[name] for parts in rounds) for name in wanted if wanted[name])


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["report", "lose", "start", "start", "end"]), st.sampled_from("abc"), st.integers(0, 9)
        )
    )
)
def test_the_fleet_never_passes_its_cap_while_shares_move_and_replies_are_lost(steps):
    fleet = Fleet(AimdSettings(), now=0)
    fleet.caps = {"key": Standing(Cap(5))}
    in_flight, share = dict.fromkeys("abc", 0), dict.fromkeys("abc", 0)
    for now, (step, proxy, waiting) in enumerate(steps):
        if step in ("report", "lose"):
            demands = {"key": Demand(in_flight[proxy], waiting, share[proxy])}
            reply = fleet.answer(Heartbeat(proxy=proxy, policy_version="", demands=demands), HERE, now)
            if step == "report":
                share[proxy] = reply.shares["key"].calls_max
        else:
            in_flight[proxy] = max(in_flight[proxy], share[proxy]) if step == "start" else 0
        assert sum(in_flight.values()) <= 5


def throttle(number):
    at = datetime.now(UTC) - timedelta(seconds=10 - number)
    return {"type": "throttle", "id": f"t{number}", "node": "elsewhere", "provider": "cloud", "credential": "cloud"} | {
        "status": 429,
        "sent_at": at,
        "ended_at": at,
    }


async def test_a_cut_seen_by_another_node_caps_three_proxies_together_and_outlives_the_coordinator(
    fleet, server, monkeypatch
):
    # However slow this machine is, the restart below counts as a short one.
    monkeypatch.setattr(heartbeats, "SILENCE_MAX_S", 600)
    proxies = [await fleet.add_proxy(remote(server)) for _ in range(3)]
    credentials = [proxy.admission.pools.credentials["cloud"] for proxy in proxies]
    await fleet.decide(throttle(1), throttle(2))
    await eventually(lambda: all(credential.cap.calls_max == 5 for credential in credentials))
    await eventually(lambda: sum(credential.limit.capacity for credential in credentials) == 5)

    server.reply = chat_reply(after=(answer := asyncio.Event()))
    calls = [task for proxy in proxies for task in fleet.begin(10, proxy)]
    await eventually(lambda: server.in_flight == 5)
    await fleet.stop_coordinator()
    await fleet.start_coordinator()
    while [(row["cap"], row["in_flight"], row["waiting"]) for row in await fleet.get("/v1/caps")] != [(5, 5, 25)]:
        await asyncio.sleep(0.02)
    answer.set()
    assert await statuses(calls) == [200] * 30
    assert server.in_flight_max == 5
    assert [row["cap"] for row in await fleet.get("/v1/caps?history=true")] == [11, 5]
    assert [row["cap"] for row in await fleet.get("/v1/caps?history=true&since=now")] == [5]
    assert sum(row["count"] for row in await fleet.get("/v1/throttles?bucket=minute&tz=Asia/Kathmandu")) == 2


async def test_one_busy_proxy_gets_the_shares_of_idle_ones(fleet, server):
    proxies = [await fleet.add_proxy(remote(server)) for _ in range(3)]
    server.reply = chat_reply(after=(answer := asyncio.Event()))
    calls = fleet.begin(20, proxies[0])
    await eventually(lambda: server.in_flight == 16)
    answer.set()
    assert await statuses(calls) == [200] * 20


async def test_a_proxy_with_no_share_works_on_when_the_coordinator_is_gone(fleet, server, monkeypatch):
    await fleet.decide(*map(throttle, range(4)))
    proxies = [await fleet.add_proxy(remote(server)) for _ in range(2)]
    limits = [proxy.admission.pools.credentials["cloud"].limit for proxy in proxies]
    await eventually(lambda: sorted(limit.capacity for limit in limits) == [0, 1])
    await fleet.stop_coordinator()
    monkeypatch.setattr(heartbeats, "SILENCE_MAX_S", 0.1)
    assert [(await fleet.chat(proxy)).status for proxy in proxies] == [200, 200]
