"""The real servers that tests share, and the rules for the whole suite."""

import os
from unittest import mock

import hypothesis
import pytest

from fleetmeter_warehouse.catalog_file import Catalog
from tests.support import services
from tests.support.command_line import CommandLine

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_configure():
    # A developer's own settings must not point a test at their real data or broker.
    for name in [name for name in os.environ if name.startswith("FLEETMETER_")]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Writing fleetmeter.duckdb is a third of a small test's time. Child processes always do it."""
    if item.get_closest_marker("catalog"):
        return (yield)
    with mock.patch.object(Catalog, "publish", lambda catalog: None):
        return (yield)


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


@pytest.fixture(scope="session")
def kafka_broker(tmp_path_factory):
    """Shared, so take a `new_topic_name()`. A test that kills its broker starts a `Broker` of its own."""
    with services.Broker(tmp_path_factory.mktemp("kafka"), secure=True) as broker:
        yield broker


@pytest.fixture(scope="session")
def llama_server():
    with services.llama_cpp() as url:
        yield url


@pytest.fixture(scope="session")
def ollama_server():
    with services.ollama() as url:
        yield url


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with services.seaweedfs(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandLine(tmp_path)
