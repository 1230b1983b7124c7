import pytest

from fleetmeter_producers.proxy.admission import heartbeats, link
from tests.support.fleets import Fleet
from tests.support.proxies import ScriptedServer


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(heartbeats, "HEARTBEAT_INTERVAL_S", 0.05)
    monkeypatch.setattr("fleetmeter_control.coordinator.fleet.HEARTBEAT_INTERVAL_S", 0.05)


@pytest.fixture
def impatient(monkeypatch):
    """Calls do not wait for a takeover."""
    monkeypatch.setattr(link, "TAKEOVER_WAIT_S", 0)


@pytest.fixture
async def fleet(tmp_path):
    async with Fleet(tmp_path) as fleet:
        await fleet.start_coordinator()
        yield fleet


@pytest.fixture
async def server():
    async with ScriptedServer() as server:
        yield server
