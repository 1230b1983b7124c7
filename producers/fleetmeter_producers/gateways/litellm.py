"""LiteLLM's `generic_api` callback, and the rules that its spans share with it."""

from decimal import Decimal
from functools import lru_cache
from io import BytesIO
from itertools import islice
from typing import Any, TypedDict

import msgspec

from fleetmeter_core.events.observations import Observation
from fleetmeter_producers.gateways.observer import (
    CALLS_PER_BODY_MAX,
    UNDECODABLE,
    Attributes,
    LabelNames,
    Observer,
    TooManyEntries,
    Translation,
    UnreadableBody,
    UnusableEntry,
    fill_stream_speeds,
    fill_usage,
    first_name,
    response_id_in,
    status_in,
)
from fleetmeter_producers.wire.charges import dollars_in, name_in, region_of, tier_of
from fleetmeter_producers.wire.counts import named_counts
from fleetmeter_producers.wire.reply import member

SENDER = "litellm"
LABEL_NAMES = LabelNames(
    tenant=(
        "metadata.user_api_key_team_alias",
        "litellm.team.alias",
        "metadata.user_api_key_team_id",
        "litellm.team.id",
    ),
    user=(
        "end_user",
        "metadata.user_api_key_end_user_id",
        "litellm.end_user.id",
        "llm.user",
        "metadata.user_api_key_user_id",
    ),
)
KEY_ALIAS = "metadata.user_api_key_alias"
# By LiteLLM's call types. It puts an "a" before those that it ran asynchronously.
OPERATIONS = {
    prefix + call_type: operation
    for prefix in ("", "a")
    for call_type, operation in {
        "completion": "chat",
        "text_completion": "completions",
        "embedding": "embeddings",
        "anthropic_messages": "messages",
        "generate_content_stream": "generate_content",
        **{name: name for name in ("responses", "rerank", "transcription", "speech", "generate_content")},
        **{name: name for name in ("image_generation", "image_edit")},
    }.items()
}

_CACHE_HIT_SUFFIX = "_cache_hit"


class _Error(msgspec.Struct, gc=False):
    error_code: Any = None


class _Entry[Metadata = dict[str, msgspec.Raw]](msgspec.Struct, gc=False):
    """The fields of a `StandardLoggingPayload` that are read. The prompt and the reply are skipped undecoded."""

    id: str
    start_s: float = msgspec.field(name="startTime")
    end_s: float = msgspec.field(name="endTime")
    first_token_s: float | None = msgspec.field(name="completionStartTime", default=None)
    litellm_call_id: Any = None
    call_type: str | None = None
    status: Any = None
    stream: Any = None
    cache_hit: Any = None
    model: Any = None
    model_group: Any = None
    custom_llm_provider: Any = None
    api_base: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    response_cost: Any = None
    end_user: Any = None
    request_tags: list[Any] | None = None
    error_information: _Error | None = None
    metadata: Metadata | None = None
    # Only for the settings to name.
    session_id: Any = None
    model_id: Any = None


_decode_entries = msgspec.json.Decoder(list[msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode
_decode_value = msgspec.json.Decoder().decode


class _EntryReader:
    """Reads entries, and of their metadata only what these attributes need."""

    def __init__(self, names: tuple[str, ...]) -> None:
        paths = {name: name.split(".") for name in names}
        in_metadata = {name: path for name, path in paths.items() if name.startswith("metadata.")}
        self.fields = [name for name in names if name in _Entry.__struct_fields__ and name != "metadata"]
        self.paths = in_metadata | {name: [name] for name in self.fields}
        self.metadata_keys = [*dict.fromkeys(path[1] for path in in_metadata.values())]
        read = dict.fromkeys((*self.metadata_keys, "usage_object"), msgspec.Raw)
        entry: Any = _Entry[TypedDict("Metadata", read, total=False)]  # type: ignore[misc, operator]
        self.decode_one, self.decode_all = msgspec.json.Decoder(entry).decode, msgspec.json.Decoder(list[entry]).decode


_reader_of = lru_cache(maxsize=1)(_EntryReader)


def translate(body: bytes, observer: Observer) -> Translation:
    """A JSON array of entries, or one on each line."""
    translation = Translation()
    reader = _reader_of((*observer.settings.attributes, *LABEL_NAMES.tenant, *LABEL_NAMES.user, KEY_ALIAS))
    for number, entry in enumerate(_entries(body, reader), 1):
        try:
            if seen := _observe(entry if type(entry) is _Entry else reader.decode_one(entry), reader, observer):
                translation.observations.append(seen)
        except (UnusableEntry, *UNDECODABLE) as error:
            translation.reject(f"entry {number}", error)
    return translation


def _entries(body: bytes, reader: _EntryReader) -> list[Any]:
    """Each is decoded already, or else is still JSON."""
    entries: list[Any]
    try:
        if body[:1024].lstrip().startswith(b"["):
            try:
                entries = reader.decode_all(body)
            except msgspec.ValidationError:
                entries = _decode_entries(body)
        else:
            entries = list(islice(filter(bytes.strip, BytesIO(body)), CALLS_PER_BODY_MAX + 1))
    except UNDECODABLE as error:
        raise UnreadableBody(f"The body is not a JSON array: {error}.") from None
    if len(entries) > CALLS_PER_BODY_MAX:
        raise TooManyEntries
    return entries


def _template(entry: _Entry, paths: dict[str, list[str]], observer: Observer) -> Observation:
    seen = observer.template(SENDER, "gateway")
    seen.operation = OPERATIONS.get(entry.call_type or "completion") or name_in(entry.call_type)
    attributes = {name: _field(entry, path) for name, path in paths.items()} | {"service.name": SENDER}
    provider = name_in(entry.custom_llm_provider)
    name_model(seen, name_in(entry.model), name_in(entry.model_group), provider)
    observer.place(seen, attributes, provider, name_in(entry.api_base))
    observer.label(seen, attributes, LABEL_NAMES, default_tags(attributes) | _tags(entry.request_tags))
    return seen


def _observe(entry: _Entry, reader: _EntryReader, observer: Observer) -> Observation | None:
    # It also logs what uses no model, such as a list of files.
    if not (entry.prompt_tokens or entry.response_cost or (entry.call_type or "completion") in OPERATIONS):
        return None
    if not name_in(call_id := entry.id[-256:]):
        raise UnusableEntry("its id is empty, or is not text")
    metadata = entry.metadata or {}
    labels = [*map(metadata.get, reader.metadata_keys), *map(entry.__getattribute__, reader.fields)]
    where = entry.call_type, entry.model, entry.model_group, entry.custom_llm_provider, entry.api_base
    if (template := observer.templates.get(key := _encode((where, labels, entry.request_tags)))) is None:
        template = observer.templates[key] = _template(entry, reader.paths, observer)
    seen = observer.dated(template, call_id, entry.start_s, entry.end_s)
    seen.streamed, seen.gateway_call_id = bool(entry.stream), name_in(entry.litellm_call_id)
    if entry.id != seen.gateway_call_id:
        seen.response_id = response_id_in(entry.id.partition(_CACHE_HIT_SUFFIX)[0])
    if entry.status == "failure":
        seen.outcome = "error"
        seen.status = status_in(entry.error_information and entry.error_information.error_code)
    usage = _decode_value(metadata.get("usage_object", b"null"))
    usage = usage if type(usage) is dict else {}
    fill_usage(seen, named_counts(usage) | _totals(entry))
    if seen.locality == "remote":
        seen.service_tier, seen.region = tier_of(usage), region_of(usage)
    # LiteLLM's `response_time` is no duration on a stream.
    if entry.stream and entry.first_token_s:
        fill_stream_speeds(seen, entry.first_token_s - entry.start_s)
    settle(seen, entry.response_cost, is_cache_hit=entry.cache_hit is True or _CACHE_HIT_SUFFIX in entry.id)
    return seen


def _totals(entry: _Entry) -> dict[str, int]:
    totals = named_counts({"prompt_tokens": entry.prompt_tokens, "completion_tokens": entry.completion_tokens})
    return totals if totals.get("prompt") else {}


def _field(entry: _Entry, path: list[str]) -> Any:
    if path[0] != "metadata":
        return getattr(entry, path[0])
    if not entry.metadata or (text := entry.metadata.get(path[1])) is None:
        return None
    value = _decode_value(text)
    for name in path[2:]:
        value = member(value, name)
    return value


def _tags(request_tags: list[Any] | None) -> dict[str, str]:
    """From `project:atlas`, `project=atlas` or a bare word. LiteLLM adds the client's User-Agent by itself."""
    tags = {}
    for tag in request_tags or ():
        if type(tag) is str and not tag.startswith("User-Agent:"):
            name, sign, value = tag.partition("=" if "=" in tag else ":")
            tags[name.strip()] = value.strip() if sign else "true"
    return tags


def default_tags(attributes: Attributes) -> dict[str, Any]:
    return {"provider_key": alias} if (alias := first_name(attributes, (KEY_ALIAS,))) else {}


def name_model(seen: Observation, model: str | None, alias: str | None, provider: str | None) -> None:
    seen.model = (model or "").removeprefix(f"{provider}/") or alias or seen.model
    seen.requested_model = alias if alias != seen.model else None


def settle(seen: Observation, cost: object, *, is_cache_hit: bool) -> None:
    """Keep LiteLLM's own figure for the cost, and take the work off a call that reached no server."""
    is_refused = seen.outcome == "error" and seen.upstream is None and seen.status in (400, 401, 402, 403, 404, 429)
    if is_cache_hit or is_refused:
        seen.node, seen.node_source, seen.locality, seen.upstream = SENDER, "sender", "remote", None
        seen.input_tokens = seen.cached_tokens = seen.cache_write_tokens = seen.quantities = None
        seen.output_tokens = seen.reasoning_tokens = seen.source = seen.first_token_ms = None
        seen.prompt_ms = seen.prompt_tps = seen.decode_ms = seen.decode_tps = None
        if is_cache_hit:
            seen.cache_hit, seen.provider, seen.sent_at, seen.reported_cost = True, "cache", seen.ended_at, Decimal(0)
        else:
            seen.outcome, seen.sent_at = "refused", None
    elif seen.locality == "remote":
        # It writes 0 for a model whose price it does not know.
        seen.reported_cost = dollars_in(cost) or None
