"""What proxies ask of the coordinator. These routes skip FastAPI's validation, since a call waits for them."""

import contextlib
import hmac
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response

from fleetmeter_api.auth import holder_of
from fleetmeter_api.routes.events import read_body
from fleetmeter_control.coordinator import Coordinator, running_coordinator
from fleetmeter_control.coordinator.fleet import Addresses
from fleetmeter_core.coordination import (
    FOLDER_TOKEN_PREFIX,
    HEARTBEAT_PATH,
    IN_FORCE_PATH,
    RESERVATION_PATH,
    Heartbeat,
    ReservationRequest,
    url_at,
)
from fleetmeter_core.keys import presented_secrets
from fleetmeter_core.refusal import Refusal


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with running_coordinator(app.state.settings, app.state.ledger) as app.state.coordinator:
        if address := getattr(app.state, "listening_at", None):
            host, port = address
            app.state.coordinator.listening_at(url_at({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port))
        yield


router = APIRouter(lifespan=_lifespan)


def _add_route[Body](
    path: str, body_type: type[Body], answer: Callable[[Coordinator, Body, Request], Awaitable[object]]
) -> None:
    decode = msgspec.json.Decoder(body_type).decode

    async def endpoint(request: Request) -> Response:
        coordinator: Coordinator = request.app.state.coordinator
        try:
            _check_node(coordinator, request)
            try:
                body = decode(await read_body(request))
            except (ValueError, RecursionError) as error:
                raise Refusal(400, "invalid_request", str(error)) from None
            return _json(200, await answer(coordinator, body, request))
        except Refusal as refusal:
            return _json(refusal.status, {"detail": refusal.message})
        except sqlite3.Error as error:
            return _json(503, {"detail": f"The coordinator cannot write its journal: {error}."})

    router.add_route(path, endpoint, methods=["POST"], include_in_schema=False)


def _check_node(coordinator: Coordinator, request: Request) -> None:
    if not coordinator.is_primary:
        raise Refusal(503, "not_the_edge", "This API only answers queries: its data folder is read-only or in use.")
    secret = next(iter(presented_secrets(dict(request.scope["headers"]))), b"")
    if secret.startswith(FOLDER_TOKEN_PREFIX.encode()):
        if not hmac.compare_digest(secret, coordinator.folder_token.encode()):
            raise Refusal(401, "invalid_api_key", "This token is from another data folder, or an earlier run.")
    elif (role := holder_of(request, coordinator.policy).role) not in ("node", "admin"):
        raise Refusal(403, "not_a_node_key", f"A proxy needs a node key, and this is a {role} key.")


def _json(status: int, content: object) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _heartbeat(coordinator: Coordinator, heartbeat: Heartbeat, request: Request) -> object:
    return coordinator.heartbeat(heartbeat, Addresses(request.scope["client"][0], request.scope["server"][0]))


async def _reservation(coordinator: Coordinator, reservation: ReservationRequest, request: Request) -> object:
    return await coordinator.reserve(reservation)


async def _in_force(coordinator: Coordinator, nothing: None, request: Request) -> None:
    await coordinator.put_in_force()


_add_route(HEARTBEAT_PATH, Heartbeat, _heartbeat)
_add_route(RESERVATION_PATH, ReservationRequest, _reservation)
_add_route(IN_FORCE_PATH, type(None), _in_force)
