import asyncio
import csv
import io
import itertools
import re
import threading
from decimal import Decimal

import pyarrow as pa
import pytest
from fastapi import HTTPException

from fleetmeter_api import report_runner
from fleetmeter_api.report_runner import ReportRunner
from fleetmeter_core.settings.api import ApiSettings
from fleetmeter_warehouse.reports.reader import TooLarge
from tests.query.fleet import client_of, get
from tests.support.books import Books, call, mint_key

ENDLESS = "SELECT count(*) FROM range(1_000_000_000_000_000)"


def test_json_csv_and_arrow_hold_the_same_rows_and_say_how_fresh_they_are(api, fleet):
    question = {"by": "model", "bucket": "day", "tz": "Europe/Budapest"}
    answer = get(api, "usage", **question)
    as_csv = api.get("/v1/usage", params=question, headers={"Accept": "text/csv"})
    as_arrow = api.get("/v1/usage", params={**question, "format": "arrow"})
    expected = [(row["bucket"], row["model"], row["cost"] and Decimal(row["cost"])) for row in answer["data"]]
    lines, table = csv.DictReader(io.StringIO(as_csv.text)), pa.ipc.open_stream(as_arrow.content).read_all()
    assert [(row["bucket"], row["model"], Decimal(row["cost"]) if row["cost"] else None) for row in lines] == expected
    assert [(row["bucket"].isoformat(), row["model"], row["cost"]) for row in table.to_pylist()] == expected
    assert answer["version"] == fleet.snapshot().version
    assert as_csv.headers["Fleetmeter-As-Of"] == as_arrow.headers["Fleetmeter-As-Of"] == answer["as_of"]


@pytest.mark.parametrize(
    ("question", "name"),
    [
        ("usage?since=yesterday", "since"),
        ("usage?since=2026-12-02&until=2026-12-01", "since"),
        ("usage?until=9999-12-31", "until"),
        ("usage?since=999999999w", "since"),
        ("usage?tz=Europe", "tz"),
        ("usage?by=tenant,cost", "by"),
        ("usage?by=node&by=model", "by"),
        ("usage?bucket=week", "bucket"),
        ("usage?bucket=minute&since=2026-01-01", "bucket"),
        ("speed?bucket=hour&since=2016-01-01", "bucket"),
        ("usage?bucket=day&top=3", "top"),
        ("usage?tenat=acme", "'tenat'"),
        ("usage?format=xml", "format"),
        ("speed?figures=cost", "figures"),
        ("speed?outcome=fine", "outcome"),
        ("calls?limit=1001", "limit"),
        ("calls?cursor=é", "cursor"),
        ("calls?cursor=W10=", "cursor"),
    ],
)
def test_a_bad_parameter_is_named(api, question, name):
    answer = api.get(f"/v1/{question}")
    assert (answer.status_code, answer.json()["detail"].partition(":")[0]) == (422, name)


def test_a_tenants_key_sees_its_own_calls_only(books):
    key, secret = mint_key("tenant", tenant="acme")
    books.store(key, call(), call(tenant="globex"))
    with client_of(books) as api:
        assert api.get("/v1/usage").status_code == 401
        api.headers["Authorization"] = f"Bearer {secret}"
        assert get(api, "usage", by="")["total"]["calls"] == get(api, "speed")["data"][0]["calls"] == 1
        assert [row["tenant"] for row in get(api, "calls")["data"]] == ["acme"]
        assert get(api, "calls", search="globex")["data"] == []
        assert api.get("/v1/usage?tenant=acme&tenant=globex").status_code == 403
        assert api.post("/v1/events", content=b"{}").status_code == 403


def test_too_many_rows_are_refused(fleet):
    with client_of(Books(fleet.settings.data, api={"report_rows_max": 5})) as api:
        for route in ("usage?by=tenant,job", "speed", "calls"):
            answer = api.get(f"/v1/{route}")
            assert (answer.status_code, "over 5 rows" in answer.text) == (422, True)
        assert len(get(api, "usage", by="tenant,job", top=5)["data"]) == 5


@pytest.mark.parametrize(
    ("limits", "query", "cause"),
    [
        ({"report_timeout_s": 0.2}, ENDLESS, "stopped after 0.2 s"),
        ({"report_memory_mb_max": 64}, "SELECT count(DISTINCT md5(range::TEXT)) FROM range(100_000_000)", "memory"),
        ({}, "FROM range(1_000_000_000_000)", "over 100,000 rows"),
    ],
)
async def test_a_report_past_a_limit_is_stopped(fleet, limits, query, cause):
    ended = threading.Event()

    def report(reader):
        try:
            reader.query(query)
        finally:
            ended.set()

    runner = ReportRunner(fleet.ledger, ApiSettings(**limits))
    with pytest.raises(TooLarge, match=cause):
        await runner.run(report)
    assert await asyncio.to_thread(ended.wait, 60)


async def test_the_time_limit_holds_while_a_report_is_in_python(fleet):
    refused = threading.Event()

    def report(reader):
        refused.wait(60)
        for _ in reader.until_stopped(itertools.count()):
            pass

    runner = ReportRunner(fleet.ledger, ApiSettings(report_timeout_s=0.2, reports_at_once=1))
    with pytest.raises(TooLarge, match="stopped after"):
        await runner.run(report)
    refused.set()
    runner._timeout_s = 60
    assert await runner.run(lambda reader: "the thread is free") == "the thread is free"


async def test_a_full_queue_refuses_at_once(fleet, monkeypatch):
    monkeypatch.setattr(report_runner, "WAITING_REPORTS_MAX", 1)
    runner, release = ReportRunner(fleet.ledger, ApiSettings(reports_at_once=1)), threading.Event()
    admitted = [asyncio.create_task(runner.run(lambda reader: release.wait(60))) for _ in range(2)]
    await asyncio.sleep(0)
    with pytest.raises(HTTPException, match="429"):
        await runner.run(lambda reader: None)
    release.set()
    assert await asyncio.gather(*admitted) == [True, True]


def test_events_get_in_while_reports_fill_every_thread(books):
    release, started = threading.Event(), threading.Semaphore(0)

    def report(reader):
        started.release()
        return release.wait(60)

    with client_of(books) as api:
        count = books.settings.api.reports_at_once
        reports = [api.portal.start_task_soon(api.app.state.reports.run, report) for _ in range(count + 50)]
        assert all(started.acquire(timeout=60) for _ in range(count))
        assert api.post("/v1/events", json=call()).status_code == 202
        release.set()
        assert all(report.result() for report in reports)


def test_the_openapi_page_needs_nothing_from_elsewhere(api):
    links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', api.get("/docs").text)
    assert len(links) == 2
    for link in links:
        assert "//" not in link and api.get(f"/{link}").status_code == 200
