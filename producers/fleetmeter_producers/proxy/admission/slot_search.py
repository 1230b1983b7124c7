"""Finds a call the first free slot in the fleet.

A waiting call stands in this proxy's queue and in its peers' at once, and leaves the others when one lets it in.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from fleetmeter_core.coordination import HEARTBEAT_INTERVAL_S, Reservation
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.peers import LeasedSlot, Peers, Route
from fleetmeter_producers.proxy.admission.pools import Pools
from fleetmeter_producers.proxy.admission.queue import Gate

# A call always waits at this many peers, and at any other that reports a free slot.
PEERS_ASKED = 2


@dataclass
class Search:
    pools: Pools
    peers: Peers
    caller: Caller
    model: str
    deployments: Sequence[Deployment]
    # Asked again while the call waits, since nodes come and go.
    routes: Callable[[], Sequence[Route]]
    reservation: Reservation | None
    arrived: float
    deadline: float

    async def run(self, preferred_node: str | None) -> Gate | LeasedSlot:
        return await self._on_node(preferred_node) or self.pools.try_enter(self.deployments) or await self._first_free()

    async def _on_node(self, node: str | None) -> Gate | LeasedSlot | None:
        if node is None:
            return None
        if own := [deployment for deployment in self.deployments if deployment.node == node]:
            return self.pools.try_enter(own)
        for peer, deployments in self.routes():
            if there := [deployment for deployment in deployments if deployment.node == node]:
                asking = self._ask(Route(peer, there), wait_s=0)
                try:
                    return await asyncio.shield(asking)
                except asyncio.CancelledError:
                    self.peers.give_back(asking)
                    raise
        return None

    async def _first_free(self) -> Gate | LeasedSlot:
        asking: dict[str, asyncio.Task[LeasedSlot | None]] = {}
        ask_at = 0.0
        try:
            with self.pools.join(self.caller.tenant, self.deployments) as waiter:
                while True:
                    if monotonic() >= ask_at or not (asking or self.deployments or self.routes()):
                        self._ask_more(asking)
                        ask_at = monotonic() + HEARTBEAT_INTERVAL_S
                    turns: list[asyncio.Future[Any]] = [waiter.turn, *asking.values()]
                    timeout_s = min(ask_at, self.deadline) - monotonic()
                    await asyncio.wait(turns, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
                    if found := waiter.take() or _take_answer(asking):
                        return found
                    if monotonic() >= self.deadline:
                        raise self._timeout()
        finally:
            for task in asking.values():
                self.peers.give_back(task)

    def _ask_more(self, asking: "dict[str, asyncio.Task[LeasedSlot | None]]") -> None:
        routes = self.routes()
        # A peer that hangs never answers, but the coordinator soon stops listing it.
        for peer_id in asking.keys() - {route.peer.id for route in routes}:
            self.peers.give_back(asking.pop(peer_id))
        for route in sorted(routes, key=self.peers.spare, reverse=True):
            if route.peer.id not in asking and (len(asking) < PEERS_ASKED or self.peers.spare(route) > 0):
                asking[route.peer.id] = self._ask(route, wait_s=self.deadline - monotonic())
        if not asking and not self.deployments:
            raise unreachable(self.model)

    def _ask(self, route: Route, *, wait_s: float) -> "asyncio.Task[LeasedSlot | None]":
        return self.peers.request_lease(route, self.caller, self.reservation, arrived=self.arrived, wait_s=wait_s)

    def _timeout(self) -> Refusal:
        message = f"No slot for {self.model} came free within {self.deadline - self.arrived:g} s."
        return Refusal(503, "queue_timeout", message, outcome="queue_timeout", retry_after_s=1)


def unreachable(model: str) -> Refusal:
    return Refusal(503, "model_unavailable", f"No node that serves {model} can be reached.", retry_after_s=1)


def _take_answer(asking: "dict[str, asyncio.Task[LeasedSlot | None]]") -> LeasedSlot | None:
    for peer_id in [peer_id for peer_id, task in asking.items() if task.done()]:
        if leased := asking.pop(peer_id).result():
            return leased
    return None
