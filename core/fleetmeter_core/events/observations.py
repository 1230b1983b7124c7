"""What gateways, SDKs and servers say about calls. Several may speak of one call, so the stream makes the calls."""

from typing import Annotated, Literal

from fleetmeter_core.events.fields import Milliseconds, Name, Rate, doc
from fleetmeter_core.events.kind import EventKind
from fleetmeter_core.events.traffic import CALL, Call

# Where a sender stands on a call's way, from the model outwards.
Vantage = Literal["server", "gateway", "client"]
NodeSource = Literal["settings", "sender", "default"]


class Observation(Call, tag="observation", kw_only=True, gc=False):
    """A call as one sender saw it, with its timing."""

    sender: Annotated[Name, doc("The program that saw the call, and its instrumentation")]
    vantage: Annotated[Vantage, doc("Where that stands: server, gateway or client")]
    parent_span_id: Annotated[Name | None, doc("The span that this one is a child of. `id` is its own")] = None
    gateway_call_id: Annotated[Name | None, doc("The gateway's own id of the call")] = None
    tenant_assumed: Annotated[bool, doc("True if nobody named a tenant, so that another sender's wins")] = False
    node_source: Annotated[NodeSource, doc("Who named the node: settings, sender, or by default nobody")] = "sender"
    cache_hit: Annotated[bool, doc("True if the gateway answered from its own cache")] = False
    queued_ms: Annotated[Milliseconds | None, doc("The wait before the server began on the call")] = None
    server_queued_ms: Annotated[Milliseconds | None, doc("The part of queued_ms spent inside the server")] = None
    first_token_ms: Annotated[Milliseconds | None, doc("From the send to the first output")] = None
    prompt_ms: Annotated[Milliseconds | None, doc("Time spent on the prompt")] = None
    decode_ms: Annotated[Milliseconds | None, doc("Time spent on the reply")] = None
    prompt_tps: Annotated[Rate | None, doc("Prompt tokens a second, cached ones left out")] = None
    decode_tps: Annotated[Rate | None, doc("Reply tokens a second")] = None
    source: Annotated[Name | None, doc("Where the speeds come from: server or stream")] = None


OBSERVATION = EventKind(
    Observation,
    view="observations",
    comment="One row for each span or log entry that a sender had of a call. Sum `calls`, where each counts once.",
    time="ended_at",
    identity=("sender", "id"),
    start="sent_at",
    checks=CALL.checks,
    logged_lead_max=CALL.logged_lead_max,
)
