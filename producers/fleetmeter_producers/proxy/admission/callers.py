"""Who is calling, and what for."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from fleetmeter_core.deployments import Deployment, ServerId
from fleetmeter_core.dimensions import DIMENSIONS, TAGS_HEADER
from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.events.traffic import DEFAULT_TENANT, Call
from fleetmeter_core.keys import Headers, refuse_web_pages
from fleetmeter_core.policy import Policy
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.tags import check_tags, parse_tags
from fleetmeter_producers.wire.request import ModelRequest

_LABEL_HEADERS = {name: dimension.header for name, dimension in DIMENSIONS.items() if dimension.header}

Labels = dict[str, Any]


class Caller(Struct, frozen=True, gc=False):
    tenant: str
    job: str | None = None
    # For a call that another proxy forwarded: the slot that it reserved here, and the wait until it did.
    lease: str | None = None
    waited_s: float = 0
    # Its other fields of `Call`, such as the key's id, the user and the tags.
    labels: Labels = {}
    # Set if the proxy that forwarded the call does its failover: the id that it gave the client, and whether it
    # knows of another server.
    call_id: str | None = None
    has_other_server: bool = False

    @property
    def key_id(self) -> str | None:
        return self.labels.get("key_id")


class Ask(Struct):
    request: ModelRequest
    # This proxy's own deployments of the model in the format, in the order of the settings. A reload changes them.
    deployments: Callable[[], Sequence[Deployment]]
    # By time.monotonic().
    arrived: float
    call_id: str
    # The servers of its attempts so far, and how many of those were sent the call.
    tried: tuple[ServerId, ...] = ()
    sends: int = 0
    # Given each attempt as it is recorded, if the caller's tokens count toward a limit.
    on_recorded: Callable[[Call], None] | None = None

    def note_attempt(self, deployment: Deployment) -> None:
        self.tried += (deployment.server,)
        self.sends += 1


def caller_of(headers: Headers, policy: Policy) -> Caller:
    if not policy.keyed:
        refuse_web_pages(headers, allow_own_pages=False)
        return _labelled(_name(headers, b"x-fleetmeter-tenant") or DEFAULT_TENANT, headers, {})
    # Azure's clients send their key under this name.
    holder = policy.holder({b"x-api-key": headers[b"api-key"], **headers} if b"api-key" in headers else headers)
    if holder.role != "tenant" or holder.tenant is None:
        lack = "cannot call models" if holder.tenant else "names no tenant to bill"
        message = f"This {holder.role} key {lack}. Make one with `fleetmeter key create --tenant NAME`."
        raise Refusal(403, "not_a_tenant_key", message)
    return _labelled(holder.tenant, headers, {"key_id": holder.key_id, "user": holder.user, "tags": holder.tags})


def _labelled(tenant: str, headers: Headers, labels: Labels) -> Caller:
    """`labels` are the key's, which win over the client's."""
    for name, header in _LABEL_HEADERS.items():
        if header in headers and labels.get(name) is None:
            labels[name] = _name(headers, header)
    if TAGS_HEADER in headers:
        try:
            tags = parse_tags(headers[TAGS_HEADER].decode().strip()) | (labels.get("tags") or {})
            check_tags(tags)
        except ValueError as error:
            cause = "it must be UTF-8" if isinstance(error, UnicodeDecodeError) else error
            raise Refusal(400, "invalid_header", f"X-Fleetmeter-Tags: {cause}.") from None
        labels["tags"] = tags or None
    return Caller(tenant, labels.pop("job", None), labels=labels)


def check_monitor(headers: Headers, policy: Policy) -> None:
    if not policy.keyed:
        refuse_web_pages(headers, allow_own_pages=False)
    elif policy.holder(headers).role not in ("admin", "read-only"):
        raise Refusal(403, "not_a_monitor_key", "Metrics cover every tenant, and need a read-only or an admin key.")


def _name(headers: Headers, header: bytes) -> str | None:
    value = headers.get(header)
    if not value:
        return None
    try:
        name = value.decode().strip()
    except UnicodeDecodeError:
        raise Refusal(400, "invalid_header", f"{header.decode().title()} must be UTF-8.") from None
    if len(name) > NAME_LENGTH_MAX:
        raise Refusal(
            400, "invalid_header", f"{header.decode().title()} may have {NAME_LENGTH_MAX} characters at most."
        )
    return name or None
