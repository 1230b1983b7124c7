import pytest

from tests.gateways.senders import Intake


@pytest.fixture
def intake(tmp_path):
    return Intake(tmp_path / "fleetmeter-data")
