import logging

import pytest

from fleetmeter_core.clock import fleet_clock
from tests.alerts.rig import Rig
from tests.support.receivers import LoopbackReceiver


@pytest.fixture
def rig(tmp_path, monkeypatch, caplog):
    rig = Rig(tmp_path / "fleetmeter-data")
    monkeypatch.setattr(fleet_clock, "seconds", rig.seconds)
    yield rig
    # A check that fails is only logged, and would pass for one that finds nothing.
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def receiver(rig):
    with LoopbackReceiver(rig.seconds) as receiver:
        receiver.added = rig.add(receiver)
        yield receiver
