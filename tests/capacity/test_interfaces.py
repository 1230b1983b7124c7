"""The same answers as commands, routes and gauges."""

import json
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from fleetmeter.cli import main
from fleetmeter_api.app import create_app
from fleetmeter_warehouse.reports.capacity.retries import Retries
from tests.support.books import Books, call, timing
from tests.support.processes import wait_until

HOSTILE = "slow\x1b[2J"


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """Half an hour on two nodes. The fast one's last retries reuse nothing."""
    books, events = Books(tmp_path_factory.mktemp("capacity")), []
    for index in range(30):
        sent_at = datetime.now(UTC) - timedelta(minutes=31 - index)
        common = {"sent_at": sent_at, "ended_at": sent_at + timedelta(seconds=5), "input_tokens": 1000}
        retry = {"attempt": 1, "cached_tokens": 990 * (index < 20), "tenant": "globex"} if index % 2 else {}
        for event, decode_tps in ((call(node="fast", **common, **retry), 40), (call(node=HOSTILE, **common), 10)):
            concurrency = 1 + index % 2
            speeds = {"decode_tps": decode_tps, "prompt_tps": 2000, "concurrency": concurrency}
            events += [event | {"output_tokens": 100}, timing(event, **speeds)]
    assert not books.store(*events).rejects
    return books


@pytest.fixture(scope="module")
def client(books):
    with TestClient(create_app(books.settings), base_url="http://127.0.0.1") as client:
        yield client


def command(books, *arguments):
    result = CliRunner().invoke(main, [*arguments, "--data", books.settings.data], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (["diagnose"], "/v1/diagnosis"),
        (["retries", "--by", "node"], "/v1/retries?by=node"),
        (["size", "--agents", "3", "--per-gpu-hour", "4.40"], "/v1/size?agents=3&per_gpu_hour=4.40"),
    ],
)
def test_a_command_and_its_route_give_the_same_rows(books, client, arguments, path):
    rows = client.get(path).json()["data"]
    assert rows
    assert json.loads(command(books, *arguments, "--format", "json")) == rows


def test_the_tables_say_what_to_do_and_keep_names_as_text(books):
    diagnosis = command(books, "diagnose")
    assert "smol on slow\\u001b[2J: too_small" in diagnosis
    assert "Choose a smaller model" in diagnosis
    assert "tok/s in all" in diagnosis
    assert "Retries of smol on fast stopped reusing the cache at" in command(books, "retries")
    assert "3,212.00 USD" in command(books, "size", "--per-gpu-hour", "4.40")


def test_retries_has_the_documented_columns(client):
    assert list(client.get("/v1/retries").json()["data"][0]) == [
        "model",
        "node",
        "tenant",
        *(field.name for field in fields(Retries)),
    ]


@pytest.mark.parametrize(
    ("path", "detail"),
    [
        (
            "/v1/retries?by=team",
            "by: 'team' is not one of tenant, job, user, key_id, node, upstream, provider, model, outcome, "
            "cost_center, tag.NAME.",
        ),
        ("/v1/size?agents=0", "agents: "),
        ("/v1/size?model=absent", "model: no profile or recorded calls"),
    ],
)
def test_a_bad_parameter_is_named(client, path, detail):
    answer = client.get(path)
    assert (answer.status_code, answer.json()["detail"][: len(detail)]) == (422, detail)


def test_verdicts_are_gauges(client):
    def raised():
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.value == 1)
        return {
            (sample.labels["node"], sample.labels.get("verdict", sample.name))
            for sample in samples
            if "model" in sample.labels
        }

    wait_until(raised, "the gauges")
    assert raised() == {(HOSTILE, "too_small"), ("fast", "healthy"), ("fast", "fleetmeter_retry_cache_stopped")}


def test_a_tenant_sees_only_its_own_retries_and_no_node(tmp_path):
    books = Books(tmp_path)
    books.store(call(tenant="acme", attempt=1), call(tenant="globex", node="theirs", attempt=1))
    key = command(books, "key", "create", "--tenant", "acme").strip()
    with TestClient(create_app(books.settings), headers={"Authorization": f"Bearer {key}"}) as client:
        assert [(row["tenant"], row["retries"]) for row in client.get("/v1/retries").json()["data"]] == [("acme", 1)]
        refused = ("/v1/retries?tenant=globex", "/v1/diagnosis", "/v1/size")
        assert [client.get(path).status_code for path in refused] == [403] * 3
