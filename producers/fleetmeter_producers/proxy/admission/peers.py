"""The other proxies of the fleet, and the slots that this one asks of them."""

import asyncio
import contextlib
import hashlib
import secrets
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

import msgspec

from fleetmeter_core.coordination import Message, Peer, Reservation, Seconds
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.fields import Name
from fleetmeter_core.tags import Tags
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.client import JsonClient, NoAnswer

SLOT_PATH = "/fleet/slot"
LEASE_HEADER = b"x-fleetmeter-reservation"

ANSWER_TIMEOUT_S = 2
AVOID_S = 5
JOBS_KEPT_MAX = 16_384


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


class LeaseRelease(Message, tag="release", kw_only=True):
    id: Name


class LeaseReply(Message, kw_only=True):
    """The deployment at which a slot is kept, or None if none came free in time."""

    deployment: Deployment | None = None


class Route(NamedTuple):
    """A peer, and those of its deployments that could serve a call."""

    peer: Peer
    deployments: Sequence[Deployment]


class LeasedSlot(NamedTuple):
    peer: Peer
    id: str
    deployment: Deployment


class Avoided(dict[str, float]):
    """Servers or peers that could not be reached just now, and until when to go elsewhere."""

    def add(self, name: str, seconds: float = AVOID_S) -> None:
        self[name] = monotonic() + max(seconds, AVOID_S)

    def has(self, name: str) -> bool:
        if name in self and self[name] <= monotonic():
            del self[name]
        return name in self


class Placements:
    """The node that each job last ran on, where its prompt may still be cached."""

    def __init__(self) -> None:
        self.unsent: dict[str, str] = {}
        self._nodes: dict[str, str] = {}

    def node_of(self, caller: Caller, model: str) -> str | None:
        return self._nodes.get(_job_key(caller, model)) if caller.job else None

    def note(self, caller: Caller, model: str, node: str) -> None:
        if caller.job:
            key = _job_key(caller, model)
            if self._nodes.get(key) != node and len(self.unsent) < JOBS_KEPT_MAX:
                self.unsent[key] = node
            self.learn({key: node})

    def learn(self, nodes: dict[str, str]) -> None:
        for key, node in nodes.items():
            self._nodes.pop(key, None)
            self._nodes[key] = node
        while len(self._nodes) > JOBS_KEPT_MAX:
            del self._nodes[next(iter(self._nodes))]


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
        self._asked: Counter[str] = Counter()
        self._releases: set[asyncio.Task[None]] = set()

    def update(self, version: str, peers: Sequence[Peer]) -> None:
        found: dict[tuple[str, str], dict[str, list[Deployment]]] = {}
        for peer in peers:
            for deployment in peer.deployments:
                for key in (
                    (name, format) for name in (deployment.model, *deployment.aliases) for format in deployment.formats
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

    def spare(self, route: Route) -> int:
        """The slots that a peer had free, less those that this proxy is asking it for."""
        nodes = {deployment.node for deployment in route.deployments}
        return sum(self.free_slots.get(node, 0) for node in nodes) - self._asked[route.peer.id]

    def request_lease(
        self, route: Route, caller: Caller, reservation: Reservation | None, *, arrived: float, wait_s: float
    ) -> "asyncio.Task[LeasedSlot | None]":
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
        )
        self._asked[route.peer.id] += 1
        task = asyncio.create_task(self._request_lease(route.peer, request))
        task.add_done_callback(lambda _: self._asked.subtract([route.peer.id]))
        return task

    def give_back(self, task: "asyncio.Task[LeasedSlot | None]") -> None:
        if not task.cancel() and not task.cancelled() and (leased := task.result()):
            self.release(leased.peer, leased.id)

    def release(self, peer: Peer, lease: str) -> None:
        task = asyncio.create_task(self._release(peer, lease))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)

    async def _request_lease(self, peer: Peer, request: LeaseRequest) -> LeasedSlot | None:
        try:
            deployment = await self._post(peer, request, request.wait_s + ANSWER_TIMEOUT_S)
        except asyncio.CancelledError:
            # The peer may have granted it, with the reply still on its way.
            self.release(peer, request.id)
            raise
        except NoAnswer as failure:
            if failure.status is None:
                self.avoided.add(peer.id)
            elif failure.status == 503:
                self.avoided.add(f"{peer.id} {request.deployments[0].model}")
            return None
        return LeasedSlot(peer, request.id, deployment) if deployment else None

    async def _release(self, peer: Peer, lease: str) -> None:
        # If this fails, the peer lets the lease lapse.
        with contextlib.suppress(NoAnswer):
            await self._post(peer, LeaseRelease(id=lease), ANSWER_TIMEOUT_S)

    async def _post(self, peer: Peer, message: Message, timeout_s: float) -> Deployment | None:
        token = self._tokens.get(peer.id, peer.token)
        return (
            await self._client.post(peer.url + SLOT_PATH, token, message, LeaseReply, timeout_s=timeout_s)
        ).deployment

    def is_avoided(self, route: Route) -> bool:
        return self.avoided.has(route.peer.id) or self.avoided.has(f"{route.peer.id} {route.deployments[0].model}")


def _job_key(caller: Caller, model: str) -> str:
    return hashlib.blake2b(msgspec.json.encode((caller.tenant, caller.job, model)), digest_size=8).hexdigest()
