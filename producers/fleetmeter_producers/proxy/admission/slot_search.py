"""Finds a call a slot in the fleet: the best of those that are free, or else the first that comes free.

A waiting call stands in this proxy's queue and in its peers' at once, and leaves the others when one lets it in.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from fleetmeter_core.coordination import HEARTBEAT_INTERVAL_S, Reservation
from fleetmeter_core.deployments import Deployment, ServerId
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.peers import LeasedSlot, Peers, Route
from fleetmeter_producers.proxy.admission.pools import Pools
from fleetmeter_producers.proxy.admission.queue import Gate, Waiter
from fleetmeter_producers.proxy.admission.replicas import WARM_LEAD_MAX

# A call always waits at this many peers, and at any other that reports a free slot.
PEERS_ASKED = 2
# This proxy's own server may run this many calls more than a peer's, since forwarding costs a hop.
OWN_LEAD_MAX = 4


class Choices(NamedTuple):
    """Where a call may go: this proxy's deployments, and its peers'."""

    own: Sequence[Deployment]
    routes: Sequence[Route]

    @property
    def all(self) -> list[Deployment]:
        return [*self.own, *(deployment for route in self.routes for deployment in route.deployments)]


class NoServer(Refusal):
    def __init__(self, model: str) -> None:
        super().__init__(503, "model_unavailable", f"No node that serves {model} can be reached.", retry_after_s=1)


@dataclass
class Search:
    pools: Pools
    peers: Peers
    caller: Caller
    model: str
    # Asked again while the call waits, since servers and nodes come and go.
    choices: Callable[[], Choices]
    warm: Sequence[ServerId]
    reservation: Reservation | None
    arrived: float
    deadline: float

    async def run(self) -> Gate | LeasedSlot:
        return (
            await self._on_better_peer()
            or self.pools.try_enter(self.choices().own, self.warm)
            or await self._first_free()
        )

    async def _on_better_peer(self) -> LeasedSlot | None:
        """A free slot on a peer that has the prompt cached, or that has less to do."""
        own, routes = self.choices()
        if not routes:
            return None
        gate = self.pools.free_gate(own, self.warm)
        is_warm_here = gate is not None and gate.deployment.server in self.warm
        if not is_warm_here and (route := self._warm_route(routes)):
            peers_lead = WARM_LEAD_MAX
        else:
            route, peers_lead = max(routes, key=self.peers.spare), -(WARM_LEAD_MAX if is_warm_here else OWN_LEAD_MAX)
            if self.peers.spare(route) <= 0:
                return None
        running_below = gate.server.used + peers_lead if gate else None
        if running_below is not None and running_below <= 0:
            return None
        asking = self._ask(route, wait_s=0, running_below=running_below)
        try:
            return await asyncio.shield(asking)
        except asyncio.CancelledError:
            self.peers.give_back(asking)
            raise

    def _warm_route(self, routes: Sequence[Route]) -> Route | None:
        narrowed = (
            route._replace(deployments=[each for each in route.deployments if each.server in self.warm])
            for route in routes
        )
        return max((route for route in narrowed if route.deployments), key=self.peers.spare, default=None)

    async def _first_free(self) -> Gate | LeasedSlot:
        asking: dict[str, asyncio.Task[LeasedSlot | None]] = {}
        ask_at, asked = 0.0, self.choices()
        try:
            with self.pools.join(self.caller.tenant, lambda: self.choices().own) as waiter:
                while True:
                    if (choices := self.choices()) != asked or monotonic() >= ask_at:
                        self._ask_more(choices, waiter, asking)
                        ask_at, asked = monotonic() + HEARTBEAT_INTERVAL_S, choices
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

    def _ask_more(self, choices: Choices, waiter: Waiter, asking: dict[str, asyncio.Task[LeasedSlot | None]]) -> None:
        if [gate.deployment for gate in waiter.gates] != list(choices.own):
            waiter.line_up()
            self.pools.dispatch()
        # A peer that hangs never answers, but the coordinator soon stops listing it.
        for peer_id in asking.keys() - {route.peer.id for route in choices.routes}:
            self.peers.give_back(asking.pop(peer_id))
        for route in sorted(choices.routes, key=self.peers.spare, reverse=True):
            if route.peer.id not in asking and (len(asking) < PEERS_ASKED or self.peers.spare(route) > 0):
                asking[route.peer.id] = self._ask(route, wait_s=self.deadline - monotonic())
        if not asking and not choices.own:
            raise NoServer(self.model)

    def _ask(self, route: Route, *, wait_s: float, running_below: int | None = None) -> asyncio.Task[LeasedSlot | None]:
        return self.peers.request_lease(
            route, self.caller, self.reservation, arrived=self.arrived, wait_s=wait_s, running_below=running_below
        )

    def _timeout(self) -> Refusal:
        message = f"No slot for {self.model} came free within {self.deadline - self.arrived:g} s."
        return Refusal(503, "queue_timeout", message, outcome="queue_timeout", retry_after_s=1)


def _take_answer(asking: dict[str, asyncio.Task[LeasedSlot | None]]) -> LeasedSlot | None:
    for peer_id in [peer_id for peer_id, task in asking.items() if task.done()]:
        if leased := asking.pop(peer_id).result():
            return leased
    return None
