import pytest

from tests.support.books import Books
from tests.support.sites import Site, kafka_section


@pytest.fixture
def books(tmp_path):
    """The same folder that `cli` works in."""
    return Books(tmp_path / "fleetmeter-data")


@pytest.fixture
def kafka_site(tmp_path, kafka_broker):
    return Site(tmp_path / "site", kafka=kafka_section(kafka_broker, partitions=1))
