"""Who is calling, and what for."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.traffic import NAME_LENGTH_MAX
from fleetmeter_core.keys import Headers, refuse_web_pages
from fleetmeter_core.policy import Policy
from fleetmeter_core.refusal import Refusal

DEFAULT_TENANT = "default"


class Caller(NamedTuple):
    tenant: str
    job: str | None = None
    # For a call that another proxy forwarded: the slot that it reserved here, and the wait until it did.
    lease: str | None = None
    waited_s: float = 0


class Ask(NamedTuple):
    # As the client typed it.
    model: str
    format: str
    # This proxy's own deployments of the model in the format, the preferred first.
    deployments: Sequence[Deployment]
    body: bytes
    # By time.monotonic().
    arrived: float

    def without_body(self) -> "Ask":
        """What may be kept for as long as the reply streams."""
        return Ask(self.model, self.format, self.deployments, b"", self.arrived)


def caller_of(headers: Headers, policy: Policy) -> Caller:
    if not policy.keyed:
        refuse_web_pages(headers, allow_own_pages=False)
        return Caller(_name(headers, b"x-fleetmeter-tenant") or DEFAULT_TENANT, _name(headers, b"x-fleetmeter-job"))
    holder = policy.holder(headers)
    if holder.tenant is None:
        message = (
            f"This {holder.role} key names no tenant to bill. Make one with `fleetmeter key create --tenant NAME`."
        )
        raise Refusal(403, "not_a_tenant_key", message)
    return Caller(holder.tenant, _name(headers, b"x-fleetmeter-job"))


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
