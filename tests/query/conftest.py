import pytest

from tests.query.fleet import client_of, stored_fleet
from tests.support.books import Books


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """Shared, so only to be read."""
    return stored_fleet(tmp_path_factory.mktemp("fleet") / "fleetmeter-data")


@pytest.fixture(scope="session")
def api(fleet):
    with client_of(fleet) as client:
        yield client


@pytest.fixture
def books(tmp_path):
    return Books(tmp_path / "fleetmeter-data")
