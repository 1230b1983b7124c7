import pytest

from tests.support.sites import Site, kafka_section


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def kafka_site(tmp_path, kafka_broker):
    return Site(tmp_path / "site", kafka=kafka_section(kafka_broker, partitions=3))
