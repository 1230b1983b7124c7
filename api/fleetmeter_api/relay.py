"""A standby passes a proxy's request on to the coordinator, so that any API's address will do."""

import socket
from typing import Self

from fastapi import Request, Response
lazy import aiohttp

from fleetmeter_control.coordinator.peers import Addresses
from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.coordination import RESERVATION_WAIT_MAX_S, url_at
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_transport.tls import client_context

# Both ends of the proxy's connection to the standby. A request that has it is not passed on again.
RELAYED_HEADER = "x-fleetmeter-relayed"
_TIMEOUT_S = 2 * RESERVATION_WAIT_MAX_S


def addresses_of(request: Request) -> Addresses:
    proxy, _, api = request.headers.get(RELAYED_HEADER, "").partition(" ")
    return Addresses(proxy or request.scope["client"][0], api or request.scope["server"][0])


def advertised_url(settings: Settings, port: int) -> str:
    """Where other APIs reach this one."""
    api, host = settings.api, settings.api.host
    if api.advertise_url:
        return api.advertise_url.rstrip("/")
    if host in ("", "0.0.0.0", "::"):
        # A certificate names a host, and the name of a container often resolves only inside it.
        host = socket.gethostname() if api.cert_file else _own_address()
    return url_at(host, port, api.scheme)


def _own_address() -> str:
    name = socket.gethostname()
    try:
        return name if is_loopback(address := socket.gethostbyname(name)) else address
    except OSError:
        return name


class CoordinatorRelay:
    def __init__(self, settings: Settings) -> None:
        self._ca_file = settings.coordinator.ca_file
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        if self._session:
            await self._session.close()

    async def send(self, url: str, request: Request, body: bytes) -> Response:
        if self._session is None:
            tls = client_context(self._ca_file) if self._ca_file else True
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=tls), timeout=aiohttp.ClientTimeout(_TIMEOUT_S)
            )
        headers = {name: value for name in ("authorization", "content-type") if (value := request.headers.get(name))}
        headers[RELAYED_HEADER] = " ".join(addresses_of(request))
        try:
            async with self._session.post(
                url + request.scope["path"], data=body, headers=headers, allow_redirects=False
            ) as reply:
                return Response(await reply.read(), reply.status, media_type="application/json")
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "no answer"
            raise Refusal(503, "not_the_edge", f"This standby cannot reach the coordinator at {url}: {cause}") from None
