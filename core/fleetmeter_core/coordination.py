"""What proxies and the coordinator say to each other, as JSON. No client's key and no upstream's key is ever in it."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.fields import Count, Name, Tokens
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import Policy
from fleetmeter_core.settings.admission import HttpUrl

HEARTBEAT_PATH = "/edge/sync"
RESERVATION_PATH = "/edge/hold"
IN_FORCE_PATH = "/edge/in-force"

HEARTBEAT_INTERVAL_S = 0.5
# A proxy that has been silent for this long is taken for dead.
SILENCE_MAX_S = 4.0
# The coordinator answers a request for a reservation within this time, if only to say that it should be asked again.
RESERVATION_WAIT_MAX_S = 3.0
# A coordinator that has not renewed its lease for this long is one no more, and a standby may take over.
LEASE_S = 5.0
# Calls under a budget wait this long for a coordinator, which is longer than any takeover.
TAKEOVER_WAIT_S = 15.0
# The token that a proxy finds in a data folder that it shares with the coordinator starts with this.
FOLDER_TOKEN_PREFIX = "fm_folder_"

Seconds = Annotated[float, Meta(ge=0, le=31 * 86_400)]


# A fleet is upgraded one process at a time, so a field keeps its name in JSON for good.
_JSON_NAMES = {
    "coordinator": "edge",
    "deployment": "offer",
    "deployments": "offers",
    "reservation": "hold",
    "token_bound": "extent",
}


class Message(msgspec.Struct, kw_only=True, omit_defaults=True, rename=_JSON_NAMES):
    pass


class TokenBound(Message, kw_only=True):
    """The most that a request can use, as far as its body tells. None leaves it to the model's context window."""

    input_tokens: Tokens | None
    output_tokens: Tokens | None
    replies: Count = 1
    # As the request asks for them.
    service_tier: Name | None = None
    region: Name | None = None
    advisor_model: Name | None = None
    # Any further models that may advise or take over.
    other_advisors: list[Name] = []
    # The further quantities that the request can cause, each with the most that it allows, or None for no limit.
    quantities: dict[Name, Tokens | None] = {}


class Reservation(Message, kw_only=True):
    id: Name
    tenant: Name
    job: Name | None = None
    user: Name | None = None
    key_id: Name | None = None
    # By this the ledger shows what became of the reservation, should its proxy be killed.
    call_id: Name | None = None
    picos: Annotated[int, Meta(ge=0)]


class ReservationRequest(Message, kw_only=True):
    id: Name
    tenant: Name
    job: Name | None = None
    user: Name | None = None
    key_id: Name | None = None
    call_id: Name | None = None
    proxy: Name | None = None
    token_bound: TokenBound
    # Where the call might go. The reservation covers the dearest.
    deployments: Annotated[list[Deployment], Meta(min_length=1)]
    waited_s: Seconds = 0
    wait_s: Seconds = 0


class ReservationReply(Message, kw_only=True):
    """With neither a reservation nor a refusal, other reservations stood in the way for all of the wait."""

    reservation: Reservation | None = None
    # Indexes of the deployments that the call may not use: they have no price, or its budget cannot pay theirs.
    unpriced: list[int] = []
    # The arguments of a Refusal.
    refusal: tuple[int, str, str] | None = None
    # A proxy that has begun to report to another coordinator must ask that one.
    coordinator: Name | None = None


class Demand(NamedTuple):
    """A proxy's use of one credential. It starts no call beyond `calls_max` until it is told otherwise."""

    in_flight: Count
    waiting: Count
    calls_max: Count


class CapShare(NamedTuple):
    """A proxy's part of a credential's cap, which the stream last changed at `changed_us`."""

    calls_max: int
    proxies: int
    # See `Cap.shared`.
    cap: tuple[int, ...]
    changed_us: int | None


class NodeLoad(NamedTuple):
    # None for a node that only relays remote calls.
    slots: Count | None
    slots_in_use: Count
    queue_depth: Count


class ServerStatus(Message, kw_only=True):
    """One upstream, as its proxy sees it."""

    node: Name
    upstream: Name
    kind: Name
    # starting, up, resting or down. It is not a Literal, so that a later release may add one.
    state: Name
    # None for a remote server that only its credential's cap limits.
    slots: Count | None = None
    slots_in_use: Count = 0
    # The provider refused a call for lack of money, and has served none since.
    out_of_money: bool = False


class Peer(Message, kw_only=True):
    """A proxy as the others see it. Its token lets them ask it for slots, and is worth nothing anywhere else."""

    id: Name
    url: HttpUrl
    token: Annotated[str, Meta(pattern=r"^[\w-]{1,128}\Z")]
    deployments: list[Deployment]


class Heartbeat(Message, kw_only=True):
    """A proxy's state. Each heartbeat is sent only after the last one's reply, so they arrive in order."""

    proxy: Name
    # The coordinator process that last answered this proxy.
    coordinator: Name | None = None
    policy_version: str
    peers_version: str = ""
    # Sent when it changes, or when the coordinator asks.
    introduction: Peer | None = None
    loads: dict[Name, NodeLoad] = {}
    servers: list[ServerStatus] = []
    demands: dict[Name, Demand] = {}
    # The node that each job last ran on, by a hash of the job. Only what is new since the last heartbeat.
    placements: dict[Name, Name] = {}
    renewed: list[Reservation] = []
    # By the id of the reservation: its call, or None if no call was made.
    settled: dict[Name, Call | None] = {}
    # By the id of the reservation: the peer that its call was forwarded to, which settles it.
    handed_over: dict[Name, Name] = {}
    # Whether more is waiting to be settled than one heartbeat carries.
    behind: bool = False
    leaving: bool = False
    # The proxy's machine, and what its clock says, in seconds since 1970.
    machine: Name | None = None
    clock_s: Annotated[float, Meta(ge=-1e11, le=1e11)] | None = None
    # How far that is ahead of the fleet's time, if a coordinator has ever told it.
    clock_offset_s: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    # None for a proxy that has no shipper.
    shipper_stalled: bool | None = None


class HeartbeatReply(Message, kw_only=True):
    """The reply to a heartbeat. The policy and the peers are sent only if the proxy's are out of date."""

    coordinator: Name | None
    introduce: bool = False
    policy: Policy | None = None
    peers_version: str = ""
    peers: list[Peer] | None = None
    free_slots: dict[str, int] = {}
    shares: dict[str, CapShare] = {}
    placements: dict[str, str] = {}
    # The fleet's time, in seconds since 1970.
    time_s: float | None = None
    # When to send the next, unless there is news. A large fleet is told to wait longer.
    interval_s: float = HEARTBEAT_INTERVAL_S


def url_at(host: str, port: int | None, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
