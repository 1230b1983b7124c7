"""Who may use which route.

`guard` runs before every route. A route says who else may come in by what it depends on; one that says nothing is
for admin, finance and read-only keys if it is a GET, and else for admin keys alone.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from fleetmeter_control.policy import policy_in
from fleetmeter_core.events.admission import TENANT_ROLES, Role
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_core.keys import check_may_listen, presented_secrets, refuse_web_pages
from fleetmeter_core.policy import Holder, Policy
from fleetmeter_core.refusal import Refusal
from fleetmeter_warehouse.ledger import Ledger

# Until the first key exists, whoever is on this machine may do everything.
OPERATOR = Holder("admin")

_READERS: tuple[Role, ...] = ("read-only", "finance")


async def public() -> None:
    """For a route that shows no data, and so needs no key."""


class Allow:
    """A dependency that lets these roles use a route too. For a tenant's role, the route must `confine` it."""

    def __init__(self, *roles: Role) -> None:
        self.roles = roles

    async def __call__(self, request: Request) -> Holder:
        holder: Holder = request.state.holder
        return holder


# Tenants' keys may use a route that takes a Viewer. It must show only `viewer.tenant`, unless that is None.
Viewer = Annotated[Holder, Depends(Allow(*TENANT_ROLES, *_READERS))]
# Nodes' keys may use a route that takes a Sender. It must call `check_may_send`.
Sender = Annotated[Holder, Depends(Allow("node"))]


def roles_of(route: APIRoute) -> list[Role] | None:
    """Whose keys may use the route. None if it needs no key."""
    declared = list(_dependencies(route.dependant))
    if public in declared:
        return None
    roles: set[Role] = {"admin", *(role for call in declared if isinstance(call, Allow) for role in call.roles)}
    return sorted(roles.union(_READERS) if route.methods == {"GET"} else roles)


async def guard(request: Request) -> None:
    if (roles := roles_of(request.scope["route"])) is None:
        return
    policy, request.state.billing = await run_in_threadpool(_policy_and_billing, request.app.state.ledger)
    try:
        holder = holder_of(request, policy)
    except Refusal as refusal:
        challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
        raise HTTPException(refusal.status, refusal.message, challenge) from None
    if holder.role not in roles:
        raise HTTPException(403, f"A {holder.role} key may not use this route.")
    request.state.holder = holder


def holder_of(request: Request, policy: Policy) -> Holder:
    headers = dict(request.scope["headers"])
    if not policy.keyed:
        refuse_web_pages(headers, allow_own_pages=True)
        return OPERATOR
    holder = policy.holder(headers)
    request.app.state.key_uses.note(holder.key_id)
    return holder


def actor_of(holder: Holder) -> str:
    return holder.key_id or "api"


def secret_of(request: Request) -> bytes:
    if request.state.holder is OPERATOR:
        return b""
    return b" ".join(dict.fromkeys(presented_secrets(dict(request.scope["headers"]))))


def confine(viewer: Holder, tenant: str | None) -> str | None:
    """The tenant to filter by, given the one that the request asked for. None means all."""
    if viewer.tenant is not None and tenant not in (None, viewer.tenant):
        raise HTTPException(403, f"This key sees only tenant {viewer.tenant}.")
    return viewer.tenant or tenant


def holds_control_events(body: bytes) -> bool:
    return _control_event_pattern().search(body) is not None


def check_may_send(sender: Holder, body: bytes) -> None:
    if sender.role != "admin" and holds_control_events(body):
        raise HTTPException(403, "Only an admin key may send control events. Nothing in this request was kept.")


def check_listening(host: str, ledger: Ledger) -> None:
    check_may_listen(host, keyed=policy_in(ledger.snapshot()).keyed)


def _policy_and_billing(ledger: Ledger) -> tuple[Policy, Billing]:
    snapshot = ledger.snapshot()
    return policy_in(snapshot), snapshot.billing


def _dependencies(dependant: Dependant) -> Iterator[Any]:
    for dependency in dependant.dependencies:
        yield dependency.call
        yield from _dependencies(dependency)


@cache
def _control_event_pattern() -> re.Pattern[bytes]:
    """Every way that JSON can spell a control event's type.

    It looks at the bytes and parses nothing, so it cannot disagree with the stream's parser about repeated fields,
    several objects on a line or where a line ends.
    """

    def spellings(word: str) -> str:
        return "".join(rf"(?:{re.escape(letter)}|\\u(?i:{ord(letter):04x}))" for letter in word)

    return re.compile(rf'"{spellings("type")}"\s*:\s*"(?:{"|".join(map(spellings, CONTROL_TYPES))})"'.encode())
