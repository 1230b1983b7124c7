"""The events that measure traffic. The ledger's columns, their comments and their checks all derive from these."""

from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from fleetmeter_core.events.fields import (
    TOKENS_MAX,
    WRONG_CLOCK_LEAD_MAX,
    Count,
    Event,
    Gpus,
    Milliseconds,
    Name,
    Rate,
    Status,
    Time,
    Tokens,
    doc,
)
from fleetmeter_core.events.kind import Counts, EventKind
from fleetmeter_core.quantities import FurtherQuantities
from fleetmeter_core.tags import Tags

LOCAL_PROVIDER = "local"
UNNAMED_MODEL = "unknown"
DEFAULT_TENANT = "default"

Outcome = Literal["ok", "error", "cancelled", "interrupted", "refused", "queue_timeout"]
Locality = Literal["local", "remote"]

# These calls reached no server, so they are free whatever the price.
UNSERVED_OUTCOMES: tuple[Outcome, ...] = ("refused", "queue_timeout")
# The same prompt again this soon after a failure is a retry, even if no header says so.
RETRY_GAP_MAX = timedelta(minutes=10)


class Call(Event, tag="call", kw_only=True, gc=False):
    id: Annotated[Name, doc("Minted by the sender. With node and ended_at, it identifies the call")]
    node: Annotated[Name, doc("The hardware that served a local call, or the proxy that relayed a remote one")]
    provider: Annotated[Name, doc("Who served the model: 'local', or a cloud provider")]
    model: Annotated[Name, doc("The model, by the name that its server lists")]
    tenant: Annotated[Name, doc("Who pays for the call")]
    job: Annotated[Name | None, doc("The tenant's own label for a run of calls")] = None
    outcome: Annotated[Outcome, doc("ok, error, cancelled, interrupted, refused or queue_timeout")] = "ok"
    status: Annotated[Status | None, doc("The HTTP status of the reply")] = None
    streamed: Annotated[bool | None, doc("Whether the reply was a stream")] = None
    sent_at: Annotated[Time | None, doc("When the server began on the call, after any wait")] = None
    ended_at: Annotated[Time, doc("When the call ended. This decides its period and its price")]
    input_tokens: Annotated[Tokens | None, doc("Prompt tokens, cached and cache-write ones included")] = None
    cached_tokens: Annotated[Tokens | None, doc("Prompt tokens that the server read from its cache")] = None
    cache_write_tokens: Annotated[Tokens | None, doc("Prompt tokens that the server wrote to its cache")] = None
    output_tokens: Annotated[Tokens | None, doc("Reply tokens, reasoning included")] = None
    reasoning_tokens: Annotated[Tokens | None, doc("Reply tokens spent on reasoning")] = None
    tokens_estimated: Annotated[bool, doc("True where the server gave no count and the proxy estimated one")] = False
    locality: Annotated[
        Locality | None, doc("local or remote. If not sent: local for provider 'local' with no credential")
    ] = None
    credential: Annotated[Name | None, doc("A label for the key of a remote call, never the secret")] = None
    operation: Annotated[Name | None, doc("The kind of request, such as chat or embeddings")] = None
    fingerprint: Annotated[Name | None, doc("A keyed hash of the prompt, equal for the attempts at one request")] = None
    attempt: Annotated[Count | None, doc("How many attempts came before this one, as the client's SDK says")] = None
    retry_of: Annotated[Name | None, doc("The id of the call that this one repeats, where known")] = None
    hardware: Annotated[Name | None, doc("The node's hardware, as configured")] = None
    quantization: Annotated[Name | None, doc("The model's quantization, as configured or as its server says")] = None
    slots: Annotated[Count | None, doc("How many calls the proxy lets through to this server at once")] = None
    import_id: Annotated[Name | None, doc("The import that brought the call, if one did")] = None
    key_id: Annotated[Name | None, doc("The id of the Fleetmeter key that made the call")] = None
    user: Annotated[Name | None, doc("The person or program behind the call, as its key or its client says")] = None
    tags: Annotated[Tags | None, doc("Labels by name, such as a project. Read one as tags['project']")] = None
    upstream: Annotated[Name | None, doc("The server that the call was sent to, by its name in the settings")] = None
    server_gpus: Annotated[Gpus | None, doc("How many of the node's GPUs the settings give that server")] = None
    assigned_gpus: Annotated[Gpus | None, doc("How many of the node's GPUs the settings give to servers, in all")] = (
        None
    )
    adapter: Annotated[Name | None, doc("The LoRA adapter that ran on top of the model")] = None
    served_model: Annotated[Name | None, doc("The model that a remote reply names, if `model` is a deployment")] = None
    service_tier: Annotated[Name | None, doc("How the provider served it, such as priority, flex or batch")] = None
    region: Annotated[Name | None, doc("Where the provider ran it, if the request chose that")] = None
    quantities: Annotated[
        FurtherQuantities | None, doc("What else is billed, by name. Read one as quantities['web_searches']")
    ] = None
    advisor_model: Annotated[Name | None, doc("The model whose tokens are the quantities named advisor_...")] = None
    reported_cost: Annotated[Decimal | None, doc("What the provider says that the call cost")] = None
    reported_currency: Annotated[Name | None, doc("The currency of reported_cost. Null means USD")] = None
    summed_calls: Annotated[
        Tokens | None, doc("Only on a row that sums up many calls: how many, or 0 where its source does not say")
    ] = None
    summed_since: Annotated[Time | None, doc("On such a row, when its span began. ended_at is the span's middle")] = (
        None
    )
    prompt_tokens_min: Annotated[
        Tokens | None, doc("On such a row, a length that each prompt reached. It picks the price's tier")
    ] = None
    response_id: Annotated[Name | None, doc("The id in the server's reply. It tells which spans are of this call")] = (
        None
    )
    trace_id: Annotated[Name | None, doc("The W3C trace that the call was part of, in hex")] = None
    requested_model: Annotated[Name | None, doc("The name that the client used, if a remote reply gave `model`")] = None


class Timing(Event, tag="timing", kw_only=True, gc=False):
    """How fast a call was. It travels in the same record as its call."""

    id: Annotated[Name, doc("The call's id")]
    queued_ms: Annotated[Milliseconds | None, doc("The wait before the server began on the call")] = None
    server_queued_ms: Annotated[Milliseconds | None, doc("The part of queued_ms spent inside the server")] = None
    first_token_ms: Annotated[Milliseconds | None, doc("From the send to the first output, on streams only")] = None
    prompt_ms: Annotated[Milliseconds | None, doc("Time spent on the prompt")] = None
    decode_ms: Annotated[Milliseconds | None, doc("Time spent on the reply")] = None
    prompt_tps: Annotated[Rate | None, doc("Prompt tokens a second, cached ones left out")] = None
    decode_tps: Annotated[Rate | None, doc("Reply tokens a second")] = None
    source: Annotated[Name | None, doc("Where the speeds come from: server or stream")] = None
    concurrency: Annotated[Rate | None, doc("The mean number of calls on the node while this one ran")] = None
    inferred_cached_tokens: Annotated[
        Tokens | None, doc("An estimate of the cache hit, where the server reports none. It is never billed")
    ] = None


class Throttle(Event, tag="throttle", kw_only=True, gc=False):
    """A 429 or 5xx from a server."""

    id: Annotated[Name, doc("Minted by the sender. With node and ended_at, it identifies the event")]
    node: Annotated[Name, doc("The node that saw it")]
    provider: Annotated[Name, doc("Who pushed back")]
    credential: Annotated[Name | None, doc("The credential that was limited. Null for a local server")] = None
    status: Annotated[Status, doc("The HTTP status")]
    sent_at: Annotated[Time | None, doc("When the call was sent")] = None
    ended_at: Annotated[Time, doc("When the answer came")]
    retry_after_ms: Annotated[Milliseconds | None, doc("How long the server asked its callers to wait")] = None
    out_of_money: Annotated[bool, doc("True for a 429 that no wait will mend, which cuts no cap")] = False
    too_large: Annotated[bool | None, doc("True for a 429 that the request earned by its size, which cuts no cap")] = (
        None
    )
    fleet_cap: Annotated[Count | None, doc("The cap that the call was sent under, if several proxies shared it")] = None


def _token_checks(counts: Counts) -> Iterator[tuple[str, Any]]:
    # A whole that was not measured counts as larger than any of its parts can be.
    yield (
        "cached_tokens and cache_write_tokens are more than input_tokens, which must include them",
        counts("cached_tokens") + counts("cache_write_tokens") > counts("input_tokens", null=2 * TOKENS_MAX),
    )
    yield (
        "reasoning_tokens are more than output_tokens, which must include them",
        counts("reasoning_tokens") > counts("output_tokens", null=TOKENS_MAX),
    )
    yield (
        "a row with summed_calls is no single call, so it cannot have a sent_at",
        (counts("summed_calls", null=-1) >= 0) & (counts("sent_at") > 0),
    )


CALL = EventKind(
    Call,
    view="calls",
    comment="One row for each call, with its timing and its cost.",
    time="ended_at",
    identity=("node", "id"),
    start="sent_at",
    checks=_token_checks,
    detail=Timing,
    # The call has been served, and its sender cannot be told of a reject, so it is billed as it is dated.
    logged_lead_max=WRONG_CLOCK_LEAD_MAX,
)
THROTTLE = EventKind(
    Throttle,
    view="throttles",
    comment="One row for each 429 or 5xx from a server.",
    time="ended_at",
    identity=("node", "id"),
    start="sent_at",
)
