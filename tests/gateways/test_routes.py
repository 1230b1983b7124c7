"""Each protocol's own answers, its limits, and who may use it."""

import gzip
import json
import logging

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fleetmeter_api.routes import events
from tests.gateways.senders import (
    MARK,
    PROTOBUF,
    as_json,
    as_protobuf,
    assert_no_prompt_in,
    cloud_event,
    litellm_entry,
    sdk_span,
)
from tests.support.books import mint_key

TRACES, LITELLM, EVENTS = "/v1/traces", "/v1/ingest/litellm", "/v1/events"
ONE, BATCH = "application/cloudevents+json", "application/cloudevents-batch+json"
GZIP = {"content-encoding": "gzip"}


def test_otlp_has_partial_success_in_the_requests_encoding(intake):
    spans = sdk_span(), sdk_span(start=5, end=2)
    answer = intake.post(TRACES, gzip.compress(as_protobuf(*spans)), PROTOBUF, **GZIP)
    partial = ExportTraceServiceResponse.FromString(answer.content).partial_success
    assert (answer.status_code, answer.headers["content-type"], partial.rejected_spans) == (200, PROTOBUF, 1)
    assert partial.error_message.startswith("span 2: it begins after its end")
    expected = {"partialSuccess": {"rejectedSpans": "1", "errorMessage": partial.error_message}}
    assert intake.post(TRACES, as_json(*spans), "application/json; charset=utf-8").json() == expected
    assert intake.post(TRACES, as_json(spans[0])).json() == {}
    assert intake.post(TRACES, b"", PROTOBUF).content == b""
    assert (intake.drained().value("SELECT count(*) FROM calls"), intake.rejects()) == (1, [])


def test_otlp_refuses_with_a_status(intake):
    answer = intake.post(TRACES, b"\xff\xff", PROTOBUF)
    assert answer.status_code == 400
    assert "not an OTLP trace request" in Status.FromString(answer.content).message
    assert "resourceSpans" in intake.post(TRACES, b'{"resourceSpans": 1}').json()["message"]
    assert intake.post(TRACES, b"{}", "text/plain").status_code == 415


def test_litellms_three_formats(intake):
    entries = [litellm_entry(start=n, end=n + 1) for n in range(3)]
    assert intake.post(LITELLM, json.dumps([*entries[:2], {"id": "x"}])).json() == {
        "lines": 2,
        "rejected": 1,
        "reason": "entry 3: Object missing required field `startTime`",
    }
    assert intake.post(LITELLM, "\n".join(map(json.dumps, entries))).json() == {"lines": 3}
    assert intake.post(LITELLM, json.dumps(entries[0])).json() == {"lines": 1}
    assert intake.post(LITELLM, "[{").status_code == 400
    assert (intake.drained().value("SELECT count(*) FROM calls"), intake.rejects()) == (3, [])


def test_cloudevents_in_each_mode_are_known_by_source_and_id(intake):
    event = cloud_event()
    usage = {"provider": "anthropic", "model": "claude", "usage": {"input_tokens": 5, "cache_read_input_tokens": 95}}
    others = [cloud_event(source="a-b", id="c"), cloud_event(source="a", id="b-c"), cloud_event(id="2", data=usage)]
    headers = {f"ce-{name}": value for name, value in event.items() if name != "data"}
    assert intake.post(EVENTS, json.dumps(event), ONE).status_code == 202
    assert intake.post(EVENTS, json.dumps([event, *others]), BATCH).json() == {"lines": 4}
    assert intake.post(EVENTS, json.dumps(event["data"]), **headers).json() == {"lines": 1}
    assert intake.drained().rows("SELECT tenant, count(*), sum(input_tokens) FROM calls GROUP BY 1") == [
        ("acme", 4, 400)
    ]
    del event["time"]
    refusal = intake.post(EVENTS, json.dumps(event), ONE)
    assert (refusal.status_code, "`time`" in refusal.json()["detail"]) == (400, True)


@pytest.mark.parametrize(("path", "limit"), [(TRACES, "TRACES_BYTES_MAX"), (LITELLM, "LITELLM_BYTES_MAX")])
def test_a_body_past_its_limit_is_refused(intake, monkeypatch, path, limit):
    announced = intake.post(path, b"", **{"content-length": str(getattr(events, limit) + 1)})
    monkeypatch.setattr(events, limit, 2**20)
    inflated = intake.post(path, gzip.compress(bytes(2**22)), **GZIP)
    assert (announced.status_code, inflated.status_code) == (413, 413)
    assert "over 1 MiB" in inflated.text


def test_too_many_entries_are_refused(intake):
    assert intake.post(LITELLM, b"1\n" * 100_001).status_code == 413


def test_keys(intake):
    keys = {"tenant": mint_key("tenant", tenant="acme"), "node": mint_key("node"), "reader": mint_key("read-only")}
    intake.store(*(key for key, _ in keys.values()))
    statuses = [
        intake.post(TRACES, as_json(sdk_span()), authorization=f"Bearer {secret}").status_code
        for secret in (*(secret for _, secret in keys.values()), "wrong")
    ]
    assert statuses == [200, 200, 403, 401]
    assert intake.drained().rows("SELECT tenant FROM calls ORDER BY 1") == [("acme",), ("helpdesk",)]


@pytest.mark.catalog
def test_no_prompt_is_kept_even_of_what_is_refused(intake, caplog):
    caplog.set_level(logging.DEBUG)
    content = dict.fromkeys(("gen_ai.input.messages", "gen_ai.prompt.0.content", "input.value", "error.type"), MARK)
    traced = {"name": MARK, "status": {"code": 2, "message": MARK}, "events": [{"name": MARK}], "more": content}
    spans = sdk_span(**traced), sdk_span(**traced, start=9), sdk_span(**traced, end=4e8)
    logged = {"messages": [{"content": MARK}], "response": MARK, "error_str": MARK, "model": "smol"}
    logged |= {"error_information": {"error_code": MARK, "traceback": MARK}, "metadata": {"prompt": MARK}}
    entries = [litellm_entry(**logged | change) for change in ({}, {"status": "failure"}, {"endTime": MARK})]
    sent = [cloud_event(data={"model": "m", "prompt": MARK, "input_tokens": count}) for count in (1, MARK)]
    bodies = [
        (TRACES, as_protobuf(*spans), PROTOBUF),
        (TRACES, as_json(*spans), "application/json"),
        (LITELLM, json.dumps(entries).encode(), "application/json"),
        (EVENTS, json.dumps(sent).encode(), BATCH),
    ]
    answers = []
    for path, body, content_type in bodies:
        intake.client.app.state.next_warning_at = 0
        answers += [intake.post(path, cut, content_type).text for cut in (body, body[:-9])]
    assert "left out" in caplog.text
    assert_no_prompt_in(intake.settings.data_dir, caplog.text, *answers)
    assert intake.drained().value("SELECT count(*) FROM observations") == 4
    assert_no_prompt_in(intake.settings.data_dir, caplog.text)
