"""A role that has died or stalled is known, with no traffic, and stays known."""

import asyncio
import threading
from datetime import UTC, datetime
from functools import partial

import pytest

from fleetmeter_control import presence
from fleetmeter_control.coordinator import fleet as fleet_module
from fleetmeter_control.coordinator import roles, service
from fleetmeter_control.coordinator.roles import Roster
from fleetmeter_control.presence import Beacon, Presence, Seat
from fleetmeter_core import clock
from fleetmeter_core.clock import Pulse
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy import upstreams
from fleetmeter_producers.proxy.admission import link
from fleetmeter_warehouse.shared_state import SharedState
from tests.coordinator.roles import PRICE, Role, becomes, metrics, rows
from tests.support.fleets import budget
from tests.support.proxies import RunningProxy, ScriptedServer


@pytest.fixture(autouse=True)
def quick_verdicts(monkeypatch):
    monkeypatch.setattr(roles, "STALLED_AFTER_S", 1)
    monkeypatch.setattr(presence, "BEAT_INTERVAL_S", 0.05)
    monkeypatch.setattr(service, "RENEW_INTERVAL_S", 0.1)
    monkeypatch.setattr(service, "WATCH_INTERVAL_S", 0.05)
    monkeypatch.setattr(fleet_module, "SILENCE_MAX_S", 1)
    monkeypatch.setattr(upstreams, "ASK_AGAIN_S", dict.fromkeys(upstreams.ASK_AGAIN_S, 0.1))


async def states(fleet):
    return sorted((row["role"], row["state"]) for row in await rows(fleet, fleet, "/v1/roles"))


async def health(fleet, role):
    async with fleet.http.get(f"{role.url}/healthz") as reply:
        return reply.status


async def test_the_dead_stay_known_through_a_restart_of_the_api_and_until_they_are_back(fleet, server, monkeypatch):
    def worker():
        return Role("worker", fleet.folder / "api")

    # A real worker beats every three seconds.
    monkeypatch.setattr(roles, "STALLED_AFTER_S", 4)
    settings = f'[edge]\nurl = "{fleet.url}"\n[[upstream]]\nname = "llama"\nurl = "{server.url}"\n'
    doomed = [fleet.enter_context(Role("proxy", fleet.folder / "gpu", settings)), fleet.enter_context(worker())]
    async with ScriptedServer() as dying:
        await fleet.enter_async_context(RunningProxy(fleet.folder / "other", dying.url, edge={"url": fleet.url}))
        alive = [("api", "up"), *[("proxy", "up")] * 2, *[("server", "up")] * 2, ("worker", "up")]
        await becomes(partial(states, fleet), alive)
    for process in doomed:
        process.kill()
    dead = [("api", "up"), ("proxy", "down"), ("proxy", "up"), ("server", "down"), ("worker", "down")]
    await becomes(partial(states, fleet), dead)
    await fleet.stop_coordinator()
    await fleet.start_coordinator()
    assert {("proxy", "down"), ("worker", "down")} <= set(await states(fleet))
    await becomes(partial(states, fleet), dead)
    assert (await metrics(fleet, fleet))[f'fleetmeter_role_up{{name="gpu:{doomed[0].port}",role="proxy"}}'] == 0

    fleet.enter_context(worker())
    fleet.enter_context(Role("proxy", fleet.folder / "gpu", settings, port=doomed[0].port))
    await becomes(partial(states, fleet), sorted([*alive[:-2], ("server", "down"), ("worker", "up")]))


async def test_a_worker_and_a_shipper_that_live_but_do_nothing_have_stalled(fleet, server, monkeypatch):
    monkeypatch.setattr(clock, "STALLED_AFTER_S", 0.5)
    monkeypatch.setattr(presence, "_BUSY_CPU_S", 100)
    proxy = await fleet.add_proxy(server.url)
    proxy.admission.link.shipper = Pulse()
    running = [("api", "up"), ("proxy", "up"), ("server", "up"), ("shipper", "stalled")]
    with Seat(fleet.books.settings, "worker") as seat, Beacon(SharedState(fleet.books.ledger.storage), seat, Pulse()):
        await becomes(partial(states, fleet), [*running, ("worker", "stalled")])
    await becomes(partial(states, fleet), [*running, ("worker", "down")])


def test_a_worker_that_was_stopped_is_not_missed_while_another_runs():
    def beat(name):
        return Presence(role="worker", name=name, at=datetime.now(UTC))

    roster = Roster((), now=0)
    roster.update({"a": beat("a"), "b": beat("b")}, now=0)
    roster.update({"a": beat("a")}, now=100)
    assert [(role.name, role.state) for role in roster.roles()] == [("a", "up")]


async def test_healthz_fails_while_no_api_can_hold_the_lease(fleet, server, monkeypatch):
    await fleet.decide(PRICE, budget("5"))
    proxy = await fleet.add_proxy(server.url)
    assert [await health(fleet, role) for role in (fleet, proxy)] == [200, 200]
    write, disk_is_full = SharedState.write, threading.Event()

    def write_unless_full(*arguments):
        if disk_is_full.is_set():
            raise FleetmeterError("No space left on device")
        write(*arguments)

    monkeypatch.setattr(SharedState, "write", write_unless_full)
    monkeypatch.setattr(link, "TAKEOVER_WAIT_S", 0)
    for change, status in ((disk_is_full.set, 503), (disk_is_full.clear, 200)):
        change()
        await becomes(lambda: asyncio.gather(health(fleet, fleet), health(fleet, proxy)), [status, status])


def test_after_an_overlapping_restart_a_worker_that_dies_is_still_replaced_under_its_name(tmp_path):
    settings = Settings(data=str(tmp_path))
    with Seat(settings, "worker"):
        second = Seat(settings, "worker")
    with pytest.raises(ZeroDivisionError), second:
        raise ZeroDivisionError
    with Seat(settings, "worker") as third:
        assert third.name == second.name
