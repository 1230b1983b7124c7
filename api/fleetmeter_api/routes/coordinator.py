"""What proxies ask of the coordinator. These routes skip FastAPI's validation, since a call waits for them."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response

from fleetmeter_api.auth import holder_of
from fleetmeter_api.intake import read_body
from fleetmeter_api.relay import RELAYED_HEADER, CoordinatorRelay, addresses_of, advertised_url
from fleetmeter_control.coordinator import Coordinator, running_coordinator
from fleetmeter_core.coordination import (
    FOLDER_TOKEN_PREFIX,
    HEARTBEAT_PATH,
    IN_FORCE_PATH,
    RESERVATION_PATH,
    Heartbeat,
    ReservationRequest,
    url_at,
)
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.keys import digest_of, presented_secrets
from fleetmeter_core.permits import PERMITS_PATH, PermitRequest
from fleetmeter_core.refusal import Refusal
from fleetmeter_transport.coordinator_files import Access

# How long a request waits for some API to become the coordinator. It is less than a proxy waits for an answer.
_VACANCY_WAIT_S = 1.5


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    state, settings = app.state, app.state.settings
    state.folder_token = FOLDER_TOKEN_PREFIX + secrets.token_hex(24)
    local_url = url = ""
    if address := getattr(state, "listening_at", None):
        host, port = address
        local_url = url_at({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        url = advertised_url(settings, settings.api.port if settings.api.cert_file else port)
    access, shipper = Access(local_url, state.folder_token), getattr(state, "shipper", None)
    async with (
        CoordinatorRelay(settings) as state.relay,
        running_coordinator(settings, state.ledger, access, url, shipper) as state.coordinator,
    ):
        yield


router = APIRouter(lifespan=_lifespan)


def _add_route[Body](
    path: str, body_type: type[Body], answer: Callable[[Coordinator, Body, Request], Awaitable[object]]
) -> None:
    decode = msgspec.json.Decoder(body_type).decode

    async def respond(request: Request) -> Response:
        coordinator: Coordinator = request.app.state.coordinator
        _check_node(coordinator, request)
        content = await read_body(request)
        if url := await _other_coordinator(coordinator, request):
            relay: CoordinatorRelay = request.app.state.relay
            return await relay.send(url, request, content)
        try:
            body = decode(content)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "invalid_request", str(error)) from None
        reply = await answer(coordinator, body, request)
        # The process may have been frozen meanwhile, and a successor would know nothing of this answer.
        if not coordinator.is_leading:
            raise _no_coordinator()
        return _json(200, reply)

    async def endpoint(request: Request) -> Response:
        try:
            return await respond(request)
        except Refusal as refusal:
            return _json(refusal.status, {"detail": refusal.message})
        except FleetmeterError as error:
            return _json(503, {"detail": str(error)})

    router.add_route(path, endpoint, methods=["POST"], include_in_schema=False)


async def _other_coordinator(coordinator: Coordinator, request: Request) -> str | None:
    """Its address, or None if this API is the coordinator."""
    give_up_at = monotonic() + _VACANCY_WAIT_S
    while not coordinator.is_leading:
        if (holder := coordinator.lease.other_holder) and holder.url and RELAYED_HEADER not in request.headers:
            return holder.url
        if coordinator.has_resigned or monotonic() >= give_up_at:
            raise _no_coordinator()
        await asyncio.sleep(0.02)
    return None


def _no_coordinator() -> Refusal:
    return Refusal(503, "not_the_edge", "This API is not the coordinator, and knows of no other that is.")


def _check_node(coordinator: Coordinator, request: Request) -> None:
    secret = next(iter(presented_secrets(dict(request.scope["headers"]))), b"")
    if secret.startswith(FOLDER_TOKEN_PREFIX.encode()):
        is_own = hmac.compare_digest(secret, request.app.state.folder_token.encode())
        if not (is_own or coordinator.knows_token(digest_of(secret))):
            raise Refusal(401, "invalid_api_key", "This token is from another data folder, or an earlier run.")
    elif (role := holder_of(request, coordinator.policy).role) not in ("node", "admin"):
        raise Refusal(403, "not_a_node_key", f"A proxy needs a node key, and this is a {role} key.")


def _json(status: int, content: object) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _heartbeat(coordinator: Coordinator, heartbeat: Heartbeat, request: Request) -> object:
    return coordinator.heartbeat(heartbeat, addresses_of(request))


async def _reservation(coordinator: Coordinator, reservation: ReservationRequest, request: Request) -> object:
    return await coordinator.reserve(reservation)


async def _permits(coordinator: Coordinator, permits: PermitRequest, request: Request) -> object:
    return coordinator.limiter.answer(permits, coordinator.policy, monotonic())


async def _in_force(coordinator: Coordinator, nothing: None, request: Request) -> None:
    await coordinator.put_in_force()


_add_route(HEARTBEAT_PATH, Heartbeat, _heartbeat)
_add_route(RESERVATION_PATH, ReservationRequest, _reservation)
_add_route(PERMITS_PATH, PermitRequest, _permits)
_add_route(IN_FORCE_PATH, type(None), _in_force)
