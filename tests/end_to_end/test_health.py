import time

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from fleetmeter_api import pipeline
from fleetmeter_api.app import create_app
from fleetmeter_streams.embedded import drain
from fleetmeter_streams.step import Step
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from tests.support.books import call
from tests.support.processes import free_port, wait_until


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(pipeline, "STUCK_AFTER_S", 0.01)
    monkeypatch.setattr(pipeline, "FRESH_FOR_S", 0)
    monkeypatch.setattr(pipeline, "KAFKA_TIMEOUT_S", 60)


def api_of(site):
    return TestClient(create_app(site.settings), base_url="http://127.0.0.1")


def metric(api, name):
    """Summed over its labels."""
    families = text_string_to_metric_families(api.get("/metrics").raise_for_status().text)
    values = [sample.value for family in families for sample in family.samples if sample.name == name]
    assert values, f"/metrics has no {name}"
    return sum(values)


def stays_healthy(api):
    api.get("/healthz")
    time.sleep(pipeline.STUCK_AFTER_S * 2)
    return api.get("/healthz").json() == {"healthy": True, "problem": None}


def test_waiting_events_without_a_worker_are_stuck_but_idleness_is_not(site):
    with api_of(site) as api:
        assert stays_healthy(api)
        site.spool(call(), call(input_tokens=-1))
        wait_until(lambda: api.get("/healthz").status_code == 503, "a stuck pipeline")
        assert "Is a worker running?" in api.get("/healthz").json()["problem"]
        assert metric(api, "fleetmeter_spool_bytes") > 200
        assert metric(api, "fleetmeter_pipeline_stuck") == 1

        drain(Step(site.settings), lambda: spool_partitions(site.settings.spool_dir))
        assert stays_healthy(api)
        assert metric(api, "fleetmeter_spool_bytes") == metric(api, "fleetmeter_pipeline_stuck") == 0
        assert metric(api, "fleetmeter_rejects_total") == 1
        assert metric(api, "fleetmeter_commit_age_seconds") > 0

        report = api.get("/v1/pipeline").json()
        [by_reason], [latest] = report["rejects_by_reason"], report["latest_rejects"]
        assert report["rejects"] == by_reason["rejects"] == 1
        assert "input_tokens" in latest["reason"] and latest["origin"].startswith("spool/lane-")
        assert api.get("/v1/pipeline", params={"until": "2020-01-01"}).json()["rejects"] == 0


def test_half_a_record_from_a_killed_writer_is_not_a_backlog(site):
    with SpoolWriter(site.settings.spool_dir) as spool:
        [segment] = spool.partition.glob("*.ndjson")
    segment.write_bytes(b'{"type":"record","key":"gpu-1","size":200}\n{"type":"ca')
    with api_of(site) as api:
        assert stays_healthy(api)


def test_lag_is_the_topics_end_less_the_ledgers_position(kafka_site):
    kafka_site.publish(*(call(node=f"gpu-{number}") for number in range(7)))
    with api_of(kafka_site) as api:
        assert metric(api, "fleetmeter_lag_records") == 7
        wait_until(lambda: api.get("/healthz").status_code == 503, "a stuck pipeline")
        kafka_site.drain()
        assert metric(api, "fleetmeter_lag_records") == 0
        assert metric(api, "fleetmeter_kafka_up") == 1
        assert stays_healthy(api)


def test_an_unreachable_broker_fails_the_health_check_and_shows_in_the_metrics(site):
    site.configure(kafka={"servers": f"127.0.0.1:{free_port()}"})
    with api_of(site) as api:
        reply = api.get("/healthz")
        assert (reply.status_code, reply.json()["problem"]) == (503, "Kafka is unavailable.")
        assert metric(api, "fleetmeter_kafka_up") == 0
        assert "connection refused" in api.get("/v1/pipeline").json()["kafka_error"]
