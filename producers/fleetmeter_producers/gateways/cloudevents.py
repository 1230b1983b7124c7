"""CloudEvents 1.0 in JSON: one event, a batch, or one whose attributes are in the headers."""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from fleetmeter_core.events.fields import Name, Time, Tokens
from fleetmeter_core.events.observations import Observation
from fleetmeter_core.events.traffic import Outcome
from fleetmeter_producers.gateways.observer import (
    CALLS_PER_BODY_MAX,
    UNDECODABLE,
    LabelNames,
    Observer,
    TooManyEntries,
    Translation,
    UnreadableBody,
    UnusableEntry,
    fill_usage,
    response_id_in,
    status_in,
)
from fleetmeter_producers.wire.charges import name_in
from fleetmeter_producers.wire.counts import NamedCounts, named_counts

ONE, BATCH = "application/cloudevents+json", "application/cloudevents-batch+json"

_LABEL_NAMES = LabelNames(tenant=("subject", "data.tenant"), user=("data.user",), job=("data.job",))


class _Data(msgspec.Struct, gc=False):
    """A call's own fields, or a provider's usage object in place of the counts."""

    model: Name
    provider: Name | None = None
    node: Name | None = None
    sent_at: Time | None = None
    outcome: Outcome = "ok"
    status: Any = None
    operation: Any = None
    response_id: Any = None
    tenant: Any = None
    user: Any = None
    job: Any = None
    tags: dict[str, Any] | None = None
    input_tokens: Tokens | None = None
    prompt_tokens: Tokens | None = None
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    reasoning_tokens: Tokens | None = None
    usage: Any = None


class _CloudEvent(msgspec.Struct, gc=False):
    specversion: Literal["1.0"]
    id: Name
    source: Name
    type: Name
    # The standard lets it be left out, but then a second copy would get another, and count again.
    time: Time
    data: _Data
    subject: Any = None


_decode_batch = msgspec.json.Decoder(list[msgspec.Raw]).decode
# Not strict, since OpenMeter's examples write counts as text.
_decode_event = msgspec.json.Decoder(_CloudEvent, strict=False).decode


def is_cloudevents(content_type: str, headers: Mapping[str, str]) -> bool:
    return content_type in (ONE, BATCH) or "ce-specversion" in headers


def translate(body: bytes, observer: Observer, content_type: str, headers: Mapping[str, str]) -> Translation:
    translation = Translation()
    for number, text in enumerate(_events(body, content_type, headers), 1):
        try:
            translation.observations.append(_observe(_decode_event(text), observer))
        except (UnusableEntry, *UNDECODABLE) as error:
            translation.reject(f"event {number}", error)
    return translation


def _events(body: bytes, content_type: str, headers: Mapping[str, str]) -> list[Any]:
    if content_type == ONE:
        return [body]
    if content_type != BATCH:
        context = {
            name: unquote(value) for name in _CloudEvent.__struct_fields__ if (value := headers.get(f"ce-{name}"))
        }
        return [msgspec.json.encode(context | {"data": msgspec.Raw(body or b"{}")})]
    try:
        events = _decode_batch(body)
    except UNDECODABLE as error:
        raise UnreadableBody(f"The body is not a JSON array of CloudEvents: {error}.") from None
    if len(events) > CALLS_PER_BODY_MAX:
        raise TooManyEntries
    return events


def _observe(event: _CloudEvent, observer: Observer) -> Observation:
    data, counts = event.data, _counts(event.data)
    if not counts and data.outcome == "ok" and data.sent_at is None:
        raise UnusableEntry("its data has no input_tokens, output_tokens, usage or sent_at")
    start_s = data.sent_at.timestamp() if data.sent_at else None
    seen = observer.dated(observer.template(event.source, "client"), event.id, start_s, event.time.timestamp())
    seen.model, seen.outcome, seen.status = data.model, data.outcome, status_in(data.status)
    seen.operation, seen.response_id = name_in(data.operation), response_id_in(data.response_id)
    attributes = {
        "subject": event.subject,
        "source": event.source,
        "type": event.type,
        "service.name": event.source,
        "data.tenant": data.tenant,
        "data.user": data.user,
        "data.job": data.job,
        "host.name": data.node,
    }
    observer.place(seen, attributes, data.provider or ("local" if data.node else None), None)
    observer.label(seen, attributes, _LABEL_NAMES, data.tags or {})
    fill_usage(seen, counts)
    return seen


def _counts(data: _Data) -> NamedCounts:
    own = {
        "prompt": data.input_tokens or data.prompt_tokens,
        "cached": data.cached_tokens,
        "written": data.cache_write_tokens,
        "output": data.completion_tokens if data.output_tokens is None else data.output_tokens,
        "reasoning": data.reasoning_tokens,
    }
    return named_counts(data.usage) | {name: count for name, count in own.items() if count is not None}
