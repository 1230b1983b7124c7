"""What each sender posts, as its source code makes it, and an API with its books to post to."""

import base64
import itertools
import json

import msgspec
import pyarrow.parquet as pq
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetmeter_api.intake import EventSpool
from fleetmeter_core.policy import Holder
from fleetmeter_core.settings import Settings
from fleetmeter_producers.gateways import litellm, otlp
from fleetmeter_producers.gateways.observer import Observer
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.query.fleet import client_of
from tests.support.books import Books, utc

NOW = utc("2027-01-01T00:00:00")
NOON_S = utc("2026-12-01T12:00:00").timestamp()
MARK = "zebra-7f3a-confidential"
PROTOBUF = "application/x-protobuf"

_ids = itertools.count(1)


def reply_id(number):
    return f"chatcmpl-{number:024}"


def span(attributes, *, start=0.0, end=2.0, service="helpdesk", scope="openai_v2", resource=None, **fields):
    """One of OTLP's `resourceSpans`, in JSON. Times are seconds after noon."""
    number = next(_ids)
    times = {"startTimeUnixNano": start, "endTimeUnixNano": end}
    fields = {
        "traceId": f"{number:032x}",
        "spanId": f"{number:016x}",
        "attributes": _pairs(attributes),
        **{name: str(int(NOON_S) * 10**9 + round(seconds * 1e9)) for name, seconds in times.items()},
        **fields,
    }
    return {
        "resource": {"attributes": _pairs({"service.name": service, **(resource or {})})},
        "scopeSpans": [{"scope": {"name": scope}, "spans": [fields]}],
    }


def _pairs(attributes):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: str(value) if type(value) is int else value}}
        for key, value in attributes.items()
        if value is not None
    ]


def sdk_span(response_id=None, tokens=(100, 20), more=None, **options):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "coder",
        "gen_ai.request.temperature": 0.2,
        "gen_ai.response.model": "coder",
        "gen_ai.response.id": response_id,
        "gen_ai.usage.input_tokens": tokens[0],
        "gen_ai.usage.output_tokens": tokens[1],
        "server.address": "litellm.internal",
        "server.port": 4000,
    }
    return span(attributes | (more or {}), **options)


def vllm_span(request_id, tokens=(100, 20), *, pace=1, **options):
    latencies = {"e2e": 1.8, "time_in_queue": 0.5, "time_to_first_token": 0.8}
    latencies |= {"time_in_model_prefill": 0.3, "time_in_model_decode": 1.0}
    attributes = {
        "gen_ai.request.id": request_id,
        "gen_ai.usage.prompt_tokens": tokens[0],
        "gen_ai.usage.completion_tokens": tokens[1],
        **{f"gen_ai.latency.{name}": seconds * pace for name, seconds in latencies.items()},
    }
    return span(attributes, **{"start": 0.1, "end": 1.9, "service": "vllm", "scope": "vllm.llm_engine"} | options)


def litellm_entry(response_id=None, tokens=(100, 20), *, start=0.05, end=1.95, metadata=None, **fields):
    call_id = f"call-{next(_ids)}"
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    return {
        "id": response_id or call_id,
        "litellm_call_id": call_id,
        "call_type": "acompletion",
        "status": "success",
        "model": "hosted_vllm/qwen3-coder",
        "model_group": "coder",
        "custom_llm_provider": "hosted_vllm",
        "api_base": "http://gpu-1:8000/v1/",
        "startTime": NOON_S + start,
        "endTime": NOON_S + end,
        **usage,
        "metadata": {"user_api_key_team_alias": "search", "usage_object": usage} | (metadata or {}),
        **fields,
    }


def cloud_event(**fields):
    data = {"provider": "openai", "model": "gpt-5", "input_tokens": "100", "output_tokens": 20}
    context = {"specversion": "1.0", "type": "llm.call", "id": "1", "source": "billing", "subject": "acme"}
    return context | {"time": "2026-12-01T12:00:00Z", "data": data} | fields


def as_json(*spans):
    return json.dumps({"resourceSpans": spans}).encode()


def as_protobuf(*spans):
    def with_base64_ids(fields):
        ids = {name: fields[name] for name in ("traceId", "spanId", "parentSpanId") if name in fields}
        return fields | {name: base64.urlsafe_b64encode(bytes.fromhex(value)).decode() for name, value in ids.items()}

    request = json.loads(as_json(*spans), object_hook=with_base64_ids)
    return ParseDict(request, ExportTraceServiceRequest()).SerializeToString()


class Intake(Books):
    def __init__(self, folder, **settings):
        super().__init__(folder, node="api-1", **settings)
        self.client = client_of(self)
        self.client.app.state.intake = EventSpool(self.settings)
        self.client.app.state.next_warning_at = 0

    def post(self, path, body, content_type="application/json", **headers):
        return self.client.post(path, content=body, headers={"content-type": content_type, **headers})

    def drained(self):
        drain(self.step, lambda: spool_partitions(self.settings.spool_dir))
        return self


def assert_no_prompt_in(folder, *logs):
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = [path.read_bytes().decode("latin-1") for path in files]
    texts += [str(pq.read_table(path, partitioning=None).to_pylist()) for path in files if path.suffix == ".parquet"]
    assert any("smol" in text for text in texts)
    assert not any(MARK in text for text in (*texts, *logs))


def observer(holder=None, **settings):
    settings = msgspec.convert({"node": "api-1", **settings}, Settings)
    return Observer(settings, holder or Holder("node"), NOW)


def observed(*entries, **options):
    """What the translators make of spans and of LiteLLM's entries."""
    observations = []
    for entry in entries:
        if "scopeSpans" in entry:
            translation = otlp.translate(as_json(entry), observer(**options), is_json=True)
        else:
            translation = litellm.translate(json.dumps([entry]).encode(), observer(**options))
        assert translation.reason is None
        observations += translation.observations
    return observations
