"""The other proxies of the fleet, and the slots that this one asks of them."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from fleetmeter_core.coordination import Message, Peer, Reservation, Seconds
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.fields import Name
from fleetmeter_core.tags import Tags
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.client import JsonClient, NoAnswer
from fleetmeter_producers.proxy.http.client import Origin

SLOT_PATH = "/fleet/slot"
LEASE_HEADER = b"x-fleetmeter-reservation"
# These say that the proxy which forwards the call does its failover. See `Caller`.
CALL_ID_HEADER = b"x-fleetmeter-call-id"
OTHER_SERVER_HEADER = b"x-fleetmeter-has-other-server"

ANSWER_TIMEOUT_S = 2
AVOID_S = 5
CONNECT_TIMEOUT_S = 2


class LeaseRequest(Message, tag="reserve", kw_only=True):
    """Asks for a slot at any of these deployments, in the peer's fair queue. The id is the secret that claims it."""

    id: Name
    tenant: Name
    job: Name | None
    labels: dict[str, Name | Tags | None] = {}  # noqa: RUF012
    deployments: list[Deployment]
    reservation: Reservation | None
    waited_s: Seconds
    wait_s: Seconds
    # Only at a server that runs fewer calls than this, since the asker has a slot of its own.
    running_below: int | None = None
    # The fleet has no healthy server for the call, so one that rests will do.
    last_resort: bool = False


class LeaseRelease(Message, tag="release", kw_only=True):
    id: Name


class LeaseReply(Message, kw_only=True):
    """The deployment at which a slot is kept, or None if none came free in time."""

    deployment: Deployment | None = None


class Route(NamedTuple):
    """A peer, and those of its deployments that could serve a call."""

    peer: Peer
    deployments: Sequence[Deployment]
    last_resort: bool = False


class LeasedSlot(NamedTuple):
    peer: Peer
    id: str
    deployment: Deployment


class Avoided(dict[str, float]):
    """Peers, or models of theirs, that could not serve a call just now, and until when to go elsewhere."""

    def add(self, name: str) -> None:
        self[name] = monotonic() + AVOID_S

    def has(self, name: str) -> bool:
        if name in self and self[name] <= monotonic():
            del self[name]
        return name in self


class Peers:
    def __init__(self, client: JsonClient) -> None:
        self.version = ""
        self.deployments: list[Deployment] = []
        # By node, as of the last heartbeat.
        self.free_slots: dict[str, int] = {}
        self.avoided = Avoided()
        self._client = client
        self._routes: dict[tuple[str, str], list[Route]] = {}
        self._tokens: dict[str, str] = {}
        self._origins: dict[str, Origin] = {}
        self._asked: Counter[str] = Counter()
        self._releases: set[asyncio.Task[None]] = set()

    def update(self, version: str, peers: Sequence[Peer]) -> None:
        found: dict[tuple[str, str], dict[str, list[Deployment]]] = {}
        for peer in peers:
            for deployment in peer.deployments:
                for key in (
                    (name, format)
                    for name in {*deployment.listed_names, *deployment.aliases}
                    for format in deployment.formats
                ):
                    found.setdefault(key, {}).setdefault(peer.id, []).append(deployment)
        by_id = {peer.id: peer for peer in peers}
        self._routes = {
            key: [Route(by_id[id], deployments) for id, deployments in of.items()] for key, of in found.items()
        }
        self._tokens = {peer.id: peer.token for peer in peers}
        self.deployments = [deployment for peer in peers for deployment in peer.deployments]
        self.version = version

    def routes(self, model: str, format: str) -> Sequence[Route]:
        return self._routes.get((model, format), ())

    def is_listed(self, peer: Peer) -> bool:
        return peer.id in self._tokens

    def origin(self, peer: Peer) -> Origin:
        if peer.url not in self._origins:
            self._origins[peer.url] = Origin(
                peer.url, connect_timeout_s=CONNECT_TIMEOUT_S, ca_file=self._client.ca_file
            )
        return self._origins[peer.url]

    def close_idle(self) -> None:
        for origin in self._origins.values():
            origin.close_idle()

    def spare(self, route: Route) -> int:
        """The slots that a peer had free, less those that this proxy is asking it for."""
        nodes = {deployment.node for deployment in route.deployments}
        return sum(self.free_slots.get(node, 0) for node in nodes) - self._asked[route.peer.id]

    def request_lease(
        self,
        route: Route,
        caller: Caller,
        reservation: Reservation | None,
        *,
        arrived: float,
        wait_s: float,
        running_below: int | None = None,
    ) -> asyncio.Task[LeasedSlot | None]:
        """Ask a peer for a slot. Pass the task to `give_back` unless its slot is used."""
        request = LeaseRequest(
            id=secrets.token_hex(16),
            tenant=caller.tenant,
            job=caller.job,
            labels=caller.labels,
            deployments=list(route.deployments),
            reservation=reservation,
            waited_s=monotonic() - arrived,
            wait_s=max(wait_s, 0),
            running_below=running_below,
            last_resort=route.last_resort,
        )
        self._asked[route.peer.id] += 1
        task = asyncio.create_task(self._request_lease(route.peer, request))
        task.add_done_callback(lambda _: self._asked.subtract([route.peer.id]))
        return task

    def give_back(self, task: asyncio.Task[LeasedSlot | None]) -> None:
        if not task.cancel() and not task.cancelled() and (leased := task.result()):
            self.release(leased.peer, leased.id)

    def release(self, peer: Peer, lease: str) -> None:
        task = asyncio.create_task(self._release(peer, lease))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        for origin in self._origins.values():
            origin.close_idle(0)

    async def _request_lease(self, peer: Peer, request: LeaseRequest) -> LeasedSlot | None:
        try:
            deployment = await self._post(peer, request, request.wait_s + ANSWER_TIMEOUT_S)
        except asyncio.CancelledError:
            # The peer may have granted it, with the reply still on its way.
            self.release(peer, request.id)
            raise
        except NoAnswer as failure:
            if failure.status is None or (failure.status == 503 and request.last_resort):
                self.avoided.add(peer.id)
            elif failure.status == 503:
                self.avoided.add(f"{peer.id} {request.deployments[0].model}")
            return None
        if deployment is None:
            return None
        # Until the next heartbeat says so, or a burst of calls would all go to the same peer.
        self.free_slots[deployment.node] = self.free_slots.get(deployment.node, 0) - 1
        return LeasedSlot(peer, request.id, deployment)

    async def _release(self, peer: Peer, lease: str) -> None:
        # If this fails, the peer lets the lease lapse.
        with contextlib.suppress(NoAnswer):
            await self._post(peer, LeaseRelease(id=lease), ANSWER_TIMEOUT_S)

    async def _post(self, peer: Peer, message: Message, timeout_s: float) -> Deployment | None:
        token = self._tokens.get(peer.id, peer.token)
        return (
            await self._client.post(peer.url + SLOT_PATH, token, message, LeaseReply, timeout_s=timeout_s)
        ).deployment

    def is_ready(self, route: Route) -> bool:
        """False if the peer has just said that its servers for the model rest."""
        return not self.avoided.has(f"{route.peer.id} {route.deployments[0].model}")
