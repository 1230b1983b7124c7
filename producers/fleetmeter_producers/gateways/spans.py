"""The attributes of a model call's span, in each dialect: the GenAI conventions old and new, OpenInference,
OpenLLMetry, LiteLLM, Envoy AI Gateway, vLLM and SGLang."""

import re
from datetime import timedelta

from msgspec import Struct

from fleetmeter_core.events.fields import TOKENS_MAX
from fleetmeter_core.events.observations import Observation
from fleetmeter_core.events.traffic import LOCAL_PROVIDER
from fleetmeter_core.quantities import undated
from fleetmeter_producers.gateways import litellm
from fleetmeter_producers.gateways.observer import (
    Attributes,
    LabelNames,
    Observer,
    UnusableEntry,
    fill_stream_speeds,
    fill_usage,
    first_name,
    milliseconds_in,
    response_id_in,
    status_in,
)
from fleetmeter_producers.wire.charges import name_in
from fleetmeter_producers.wire.counts import NamedCounts
from fleetmeter_producers.wire.figures import DECODE_TOKENS_MIN, PROMPT_TOKENS_MIN, thousandths, tokens_per_second

_USAGE = {
    "prompt": ("input_tokens", "prompt_tokens"),
    "output": ("output_tokens", "completion_tokens"),
    "cached": ("cache_read.input_tokens", "cache_read_input_tokens", "cached_tokens"),
    "written": ("cache_creation.input_tokens", "cache_creation_input_tokens", "cache_write.input_tokens"),
    "reasoning": ("reasoning.output_tokens", "reasoning_tokens"),
    "total": ("total_tokens",),
}
_OPENINFERENCE_USAGE = {
    "prompt": "prompt",
    "completion": "output",
    "total": "total",
    "prompt_details.cache_read": "cached",
    "prompt_details.cache_write": "written",
    "prompt_details.cache_creation": "written",
    "prompt_details.audio": "input_audio_tokens",
    "completion_details.audio": "output_audio_tokens",
    "completion_details.reasoning": "reasoning",
}
# Each attribute with a count, and that count's name in `wire.counts`.
_COUNTS = {
    **{f"gen_ai.usage.{theirs}": ours for ours, names in _USAGE.items() for theirs in names},
    **{f"llm.token_count.{theirs}": ours for theirs, ours in _OPENINFERENCE_USAGE.items()},
    "llm.usage.total_tokens": "total",
}
_OPERATION = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "litellm.call_type")
_OPERATIONS = {
    **litellm.OPERATIONS,
    "chat": "chat",
    "embeddings": "embeddings",
    "LLM": "chat",
    "EMBEDDING": "embeddings",
    "RERANKER": "rerank",
}
# The spans of agents and chains repeat the sums of the calls within them.
_WRAPPERS = ("traceloop.span.kind", "gen_ai.agent.name", "gen_ai.tool.name")
_REQUESTED_MODEL = ("gen_ai.request.model", "llm.model_name", "embedding.model_name", "reranker.model_name")
_SERVED_MODEL = ("gen_ai.response.model",)
_PROVIDER = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
_BASE_URL = ("gen_ai.openai.api_base", "llm.openai.api_base", "openai.api_base")
_TIER = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")
_STATUS = ("litellm.provider.error.code", "error.code", "http.response.status_code", "error.type")
_STREAMED = ("gen_ai.request.stream", "llm.is_streaming", "gen_ai.is_streaming", "litellm.request.streaming")
_LITELLM_MODEL = ("litellm.provider.model", "gen_ai.request.model")
_LITELLM_ALIAS = ("litellm.model_group", "gen_ai.request.model")
_LITELLM_COST = ("gen_ai.cost.total_cost", "litellm.cost.total")
_LABEL_NAMES = LabelNames(
    tenant=("fleetmeter.tenant",),
    user=(
        "fleetmeter.user",
        "user.id",
        "enduser.id",
        "llm.user",
        "gen_ai.user",
        "traceloop.association.properties.user_id",
    ),
    job=("fleetmeter.job", "traceloop.workflow.name"),
)
_ENVIRONMENT = ("deployment.environment.name", "deployment.environment")
_QUEUED, _FIRST_TOKEN, _PREFILL, _DECODE, _WHOLE = _LATENCIES = tuple(
    f"gen_ai.latency.{name}"
    for name in ("time_in_queue", "time_to_first_token", "time_in_model_prefill", "time_in_model_decode", "e2e")
)

_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
_ENVOY = "ai-gateway"
# These differ from call to call, and no template reads them.
_OWN = frozenset(
    (*_COUNTS, *_LATENCIES, *_LITELLM_COST, _FIRST_CHUNK, "gen_ai.request.id", "gen_ai.response.id", "litellm.call_id")
)
# No other attribute is decoded, unless the settings name it.
ATTRIBUTES = _OWN.union((
    *_OPERATION, *_WRAPPERS, *_REQUESTED_MODEL, *_SERVED_MODEL, *_PROVIDER, *_BASE_URL, *_TIER, *_STATUS, *_STREAMED,
    *_LITELLM_MODEL, *_LITELLM_ALIAS, *_ENVIRONMENT, *_LABEL_NAMES.tenant, *_LABEL_NAMES.user, *_LABEL_NAMES.job,
    *litellm.LABEL_NAMES.tenant, *litellm.LABEL_NAMES.user, litellm.KEY_ALIAS, "litellm.cache_hit",
    "service.name", "host.name", "k8s.node.name", "server.address", "server.port",
))  # fmt: skip

# vLLM runs each prompt of a request by itself, under the request's id and a number.
_PART_OF_REQUEST = re.compile(r"([a-z]+-.{16,})[-_]\d{1,5}")


class SpanHead(Struct, gc=False):
    # The instrumentation that made it.
    scope: str
    # In hex, or empty.
    trace_id: str
    span_id: str
    parent_span_id: str
    start_ns: int
    end_ns: int
    failed: bool


class _Traits(Struct, frozen=True, gc=False):
    scope: str
    failed: bool
    is_server: bool
    is_litellm: bool
    has_counts: bool


def observe(span: SpanHead, attributes: Attributes, observer: Observer) -> Observation | None:
    """None unless the span is of a model call. `attributes` are its own, over its resource's."""
    counts = _counts(attributes)
    is_server = _WHOLE in attributes or _FIRST_TOKEN in attributes
    is_litellm = "litellm.call_id" in attributes or span.scope == litellm.SENDER
    traits = _Traits(span.scope, span.failed, is_server, is_litellm, any(counts.values()))
    own = _OWN - observer.chosen if observer.chosen else _OWN
    key = traits, *[item for item in attributes.items() if item[0] not in own]
    try:
        template = observer.templates[key]
    except KeyError:
        template = observer.templates[key] = _template(traits, attributes, observer)
    if template is None:
        return None
    if not span.span_id:
        raise UnusableEntry("it has no id")
    seen = observer.dated(template, span.span_id, span.start_ns // 1000 / 1e6, span.end_ns // 1000 / 1e6)
    seen.trace_id, seen.parent_span_id = span.trace_id or None, span.parent_span_id or None
    if (
        _ENVOY in span.scope
        and "gen_ai.usage.input_tokens" in attributes
        and first_name(attributes, _PROVIDER) == "anthropic"
    ):
        # Envoy copies Anthropic's own count, which leaves the cache out.
        counts["prompt"] = counts.get("prompt", 0) + counts.get("cached", 0) + counts.get("written", 0)
    fill_usage(seen, counts)
    if is_server:
        _read_server(seen, attributes)
        return seen
    seen.response_id = response_id_in(attributes.get("gen_ai.response.id"))
    if _FIRST_CHUNK in attributes:
        fill_stream_speeds(seen, attributes[_FIRST_CHUNK])
    if is_litellm:
        _read_litellm(seen, attributes)
    return seen


def _template(traits: _Traits, attributes: Attributes, observer: Observer) -> Observation | None:
    kind = first_name(attributes, _OPERATION)
    operation = _OPERATIONS.get(kind or "")
    if not (traits.is_server or operation or _is_unnamed_call(traits, attributes, kind)):
        return None
    is_gateway = traits.is_litellm or _ENVOY in traits.scope
    sender = f"{first_name(attributes, ('service.name',)) or 'unknown_service'}/{traits.scope}"[:256]
    seen = observer.template(sender, "server" if traits.is_server else "gateway" if is_gateway else "client")
    seen.operation = operation
    if traits.failed or "error.type" in attributes:
        seen.outcome = "error"
        seen.status = next(filter(None, (status_in(attributes.get(name)) for name in _STATUS)), None)
    provider = LOCAL_PROVIDER if traits.is_server else first_name(attributes, _PROVIDER)
    if traits.is_litellm:
        model, alias = first_name(attributes, _LITELLM_MODEL), first_name(attributes, _LITELLM_ALIAS)
        litellm.name_model(seen, model, alias, provider)
        observer.label(seen, attributes, litellm.LABEL_NAMES, litellm.default_tags(attributes))
    else:
        _name_model(seen, attributes)
        environment = first_name(attributes, _ENVIRONMENT)
        observer.label(seen, attributes, _LABEL_NAMES, {"env": environment} if environment else {})
    observer.place(seen, attributes, provider, None if traits.is_server else _address(attributes))
    for name in _STREAMED:
        if name in attributes:
            seen.streamed = attributes[name] in (True, "True", "true")
    if seen.locality == "remote":
        seen.service_tier = first_name(attributes, _TIER)
    return seen


def _counts(attributes: Attributes) -> NamedCounts:
    counts: NamedCounts = {}
    for name in filter(_COUNTS.__contains__, attributes):
        count, ours = attributes[name], _COUNTS[name]
        # JavaScript has only floats. Of two names for one count, the larger is taken.
        if type(count) in (int, float) and counts.get(ours, 0) <= count <= TOKENS_MAX:
            counts[ours] = int(count)
    return counts


def _is_unnamed_call(traits: _Traits, attributes: Attributes, kind: str | None) -> bool:
    """Older instrumentations name no operation, and LiteLLM has more of them than the convention."""
    if kind:
        return traits.is_litellm and kind != "invoke_agent" and traits.has_counts
    has_ended = traits.has_counts or (traits.failed and not attributes.keys().isdisjoint(_PROVIDER))
    has_model = not attributes.keys().isdisjoint(_REQUESTED_MODEL + _SERVED_MODEL)
    return has_ended and has_model and attributes.keys().isdisjoint(_WRAPPERS)


def _name_model(seen: Observation, attributes: Attributes) -> None:
    requested, served = first_name(attributes, _REQUESTED_MODEL), first_name(attributes, _SERVED_MODEL)
    seen.model = requested or served or seen.model
    if served and served != seen.model and undated(served) != undated(seen.model):
        seen.served_model = served


def _address(attributes: Attributes) -> str | None:
    if not (host := first_name(attributes, ("server.address",))):
        return first_name(attributes, _BASE_URL)
    host = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
    port = attributes.get("server.port")
    # The instrumentations leave 443 out.
    return f"{host}:{port}" if type(port) is int else host if "//" in host else f"https://{host}"


def _read_server(seen: Observation, attributes: Attributes) -> None:
    request_id = name_in(attributes.get("gen_ai.request.id")) or ""
    part = _PART_OF_REQUEST.fullmatch(request_id) if request_id[-1:].isdigit() else None
    seen.response_id = part[1] if part else request_id or None
    get = attributes.get
    queued_ms, first_ms = milliseconds_in(get(_QUEUED)), milliseconds_in(get(_FIRST_TOKEN))
    seen.prompt_ms, seen.decode_ms = milliseconds_in(get(_PREFILL)), milliseconds_in(get(_DECODE))
    if queued_ms is not None and seen.sent_at:
        seen.queued_ms = seen.server_queued_ms = queued_ms
        seen.sent_at = min(seen.sent_at + timedelta(milliseconds=queued_ms), seen.ended_at)
    if first_ms is not None:
        seen.first_token_ms = thousandths(max(first_ms - (queued_ms or 0), 0))
    seen.source = "server"
    # vLLM's span does not say how much of the prompt was cached.
    if seen.input_tokens and seen.cached_tokens is not None:
        processed = seen.input_tokens - seen.cached_tokens
        seen.prompt_tps = tokens_per_second(processed, seen.prompt_ms) if processed >= PROMPT_TOKENS_MIN else None
    if (tokens := seen.output_tokens or 0) >= DECODE_TOKENS_MIN:
        seen.decode_tps = tokens_per_second(tokens - 1, seen.decode_ms)


def _read_litellm(seen: Observation, attributes: Attributes) -> None:
    seen.gateway_call_id = name_in(attributes.get("litellm.call_id"))
    if seen.response_id == seen.gateway_call_id:
        seen.response_id = None
    cost = attributes.get(_LITELLM_COST[0], attributes.get(_LITELLM_COST[1]))
    litellm.settle(seen, cost, is_cache_hit=attributes.get("litellm.cache_hit") is True)
