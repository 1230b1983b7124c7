"""The target and the seeds for the translators of gateways' bodies."""

import json
from functools import partial

import numpy as np

from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_producers.gateways import cloudevents, litellm, otlp
from fleetmeter_producers.gateways.observer import UnreadableBody
from fleetmeter_streams.check import check
from fleetmeter_streams.decode import decode
from fleetmeter_streams.merge import merged_calls
from tests.gateways.senders import (
    NOON_S,
    NOW,
    as_json,
    as_protobuf,
    cloud_event,
    litellm_entry,
    observer,
    reply_id,
    sdk_span,
    span,
    vllm_span,
)

_TRANSLATORS = [
    partial(otlp.translate, is_json=False),
    partial(otlp.translate, is_json=True),
    litellm.translate,
    partial(cloudevents.translate, content_type=cloudevents.BATCH, headers={}),
]
_OBSERVER = observer(ingest={"job": ["metadata.requester_metadata.run"], "tags": {"app": "service.name"}})


def gateways(data):
    """A byte chooses the translator. A body is refused by name, or gives only what the worker takes whole."""
    if not data:
        return
    try:
        observations = _TRANSLATORS[data[0] % len(_TRANSLATORS)](data[1:], _OBSERVER).observations
    except UnreadableBody as refusal:
        str(refusal).encode()
        return
    if observations:
        batch = decode([encode_lines(observations)])
        check(batch, NOW, from_log=True)
        assert (batch.unusable, len(batch.events[OBSERVATION])) == ([], len(observations))
        assert len(merged_calls(batch.events[OBSERVATION], np.zeros(len(observations), np.int64))) == 1


_LITELLM = {"litellm.call_id": "c", "litellm.cache_hit": False, "gen_ai.cost.total_cost": 0.5, "error.type": "429"}
_STREAM = {"gen_ai.response.time_to_first_chunk": 0.5, "gen_ai.usage.cache_read.input_tokens": 9}
_SPANS = [
    sdk_span(reply_id(1), more=_STREAM),
    sdk_span(more=_LITELLM | {"server.address": "api.example.com"}),
    vllm_span(reply_id(1)),
    span({"openinference.span.kind": "LLM", "llm.token_count.prompt": 5, "llm.token_count.total": 9}),
]
_ENTRY = litellm_entry(
    reply_id(1),
    metadata={"requester_metadata": {"run": 7}},
    stream=True,
    completionStartTime=NOON_S + 1,
    response_cost=0.5,
    request_tags=["a:b"],
    cache_hit=False,
    error_information={"error_code": "500"},
    end_user="ann",
)
_CLOUD = _ENTRY | {"custom_llm_provider": "openai", "api_base": "https://api.example.com"}
_DATA = {"model": "m", "node": "n", "sent_at": "2026-12-01T11:00:00Z", "tags": {"a": "b"}, "usage": {"total_tokens": 9}}
SEEDS = [
    b"\0" + as_protobuf(*_SPANS),
    *(b"\1" + as_json(each) for each in _SPANS),
    *(b"\2" + json.dumps(entries).encode() for entries in ([_ENTRY, _CLOUD], _CLOUD)),
    b"\3" + json.dumps([cloud_event(), cloud_event(data=_DATA)]).encode(),
]
