"""Calls are dated by the fleet's time, whatever a node's clock says."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from fleetmeter_control.coordinator import fleet as fleet_module
from fleetmeter_control.coordinator.fleet import agreed_time
from fleetmeter_core.clock import FleetClock
from fleetmeter_core.coordination import Heartbeat
from fleetmeter_core.settings.admission import AimdSettings
from tests.coordinator.roles import PRICE, Role, becomes, in_front_of, metrics, seconds_from_now
from tests.support.fleets import Fleet, budget, statuses
from tests.support.proxies import json_reply, spooled
from tests.support.spools import serve

DAY_S = 86_400


async def test_a_proxy_that_is_a_day_slow_and_then_jumps_three_days_ahead(fleet, server):
    async def offsets_in_days():
        exported = await metrics(fleet, fleet) | await metrics(fleet, proxy)
        return [round(value / DAY_S, 3) for name, value in exported.items() if "clock_offset" in name]

    await fleet.decide(PRICE, budget("5", per="day"))
    settings = in_front_of(server, fleet)
    proxy = await fleet.enter_context(Role("proxy", fleet.folder / "gpu", settings, clock_offset_s=-DAY_S)).healthy()
    assert await statuses(fleet.begin(30, proxy, max_tokens=5)) == [200] * 5 + [402] * 25
    await becomes(offsets_in_days, [-1, -1])
    assert "The clock of this machine is 1 day, 0:00:00 behind the fleet's" in proxy.output

    proxy.set_clock(3 * DAY_S)
    assert await statuses(fleet.begin(30, proxy, tenant="other")) == [200] * 30
    await becomes(offsets_in_days, [3, 3])
    await asyncio.to_thread(proxy.wait_for_output, "3 days, 0:00:00 ahead")

    await fleet.stop_coordinator()
    proxy.kill()
    proxy = await fleet.enter_context(Role("proxy", proxy.home, settings, clock_offset_s=400 * DAY_S)).healthy()
    assert (await fleet.chat(proxy, tenant="other")).status == 200
    fleet.book()
    ages = "SELECT count(*), sum(cost), bool_and(abs(epoch(now() - ended_at)) < 600) FROM calls"
    assert (fleet.books.rows(ages), fleet.books.rejects()) == ([(61, 36, True)], [])


async def test_calls_and_throttles_take_their_time_from_the_coordinator(tmp_path, server):
    async with Fleet(tmp_path) as fleet:
        api = await fleet.enter_context(Role("api", tmp_path / "api", clock_offset_s=DAY_S)).healthy()
        proxy = await fleet.enter_context(Role("proxy", tmp_path / "gpu", in_front_of(server, api))).healthy()
        server.reply = json_reply({"error": {"code": "rate_limit_exceeded"}}, status=429)
        await fleet.chat(proxy)
        events = [event for kind in ("call", "throttle") for event in spooled(proxy.home, kind)]
        assert [round(seconds_from_now(event["ended_at"]) / DAY_S, 2) for event in events] == [1, 1]


@pytest.mark.parametrize("offset_s", [-50 * 365 * DAY_S, 3 * DAY_S], ids=["reset", "fast"])
async def test_a_worker_with_a_wrong_clock_rejects_no_call_and_keeps_the_spool_for_a_restore(fleet, offset_s):
    books = fleet.books
    serve(books, 20, restarts=2, ended_at=datetime.now(UTC).isoformat())
    worker = fleet.enter_context(Role("worker", books.settings.data_dir, clock_offset_s=offset_s))
    await asyncio.to_thread(worker.wait_for_output, "Worker reading")
    assert await asyncio.to_thread(worker.stop) == 0
    assert (books.value("SELECT count(*) FROM calls"), books.rejects()) == (20, [])
    assert list(books.settings.spool_dir.glob("*/stored/*"))


@pytest.mark.parametrize(
    ("others_s", "agreed_s"),
    [
        pytest.param([], 0, id="alone"),
        pytest.param([DAY_S], 0, id="one against one"),
        pytest.param([1, -DAY_S], 0, id="one wrong node"),
        pytest.param([5, 6, 7], 0, id="a small difference"),
        pytest.param([DAY_S, DAY_S + 1], DAY_S, id="the coordinator is slow"),
        pytest.param([-DAY_S, -DAY_S - 1, -DAY_S - 2], -DAY_S, id="the coordinator is fast"),
    ],
)
def test_most_machines_outvote_the_coordinators_clock(others_s, agreed_s):
    assert agreed_time(0, others_s) == agreed_s


@pytest.mark.parametrize(
    ("others_s", "so_far_s", "agreed_s"),
    [
        pytest.param([DAY_S], DAY_S, DAY_S, id="the coordinator's has jumped"),
        pytest.param([DAY_S], 0, 0, id="the node's has jumped"),
        pytest.param([DAY_S, DAY_S], 0, DAY_S, id="no tie"),
    ],
)
def test_the_time_so_far_breaks_a_tie(others_s, so_far_s, agreed_s):
    assert agreed_time(0, others_s, so_far_s) == agreed_s


def test_the_fleets_time_leaps_only_once_a_majority_has_lasted(monkeypatch):
    def days_ahead_at(now):
        heartbeat = Heartbeat(
            proxy="gpu", policy_version="", machine="gpu", clock_s=true_s + DAY_S, clock_offset_s=DAY_S
        )
        fleet.answer(heartbeat, fleet_module.Addresses("127.0.0.1", "127.0.0.1"), now)
        fleet.tend(now)
        return round((fleet_module.fleet_clock.seconds() - true_s) / DAY_S)

    true_s = time.time()
    monkeypatch.setattr(fleet_module, "fleet_clock", FleetClock())
    monkeypatch.setattr(time, "time", lambda: true_s + DAY_S)
    fleet = fleet_module.Fleet(AimdSettings(), machine="api", now=0)
    assert [days_ahead_at(now) for now in (0, 3, 5)] == [0, 0, 1]
