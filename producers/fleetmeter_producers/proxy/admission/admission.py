"""The way in for each call, and the turn that it gets: a ticket here, or a slot on a peer."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.coordination import HEARTBEAT_INTERVAL_S, Reservation, url_at
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.traffic import Call, Throttle
from fleetmeter_core.keys import Headers, check_may_listen
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.callers import Ask, Caller, caller_of, check_monitor
from fleetmeter_producers.proxy.admission.client import JsonClient
from fleetmeter_producers.proxy.admission.heartbeats import Heartbeats
from fleetmeter_producers.proxy.admission.link import CoordinatorLink
from fleetmeter_producers.proxy.admission.peers import LEASE_HEADER, Avoided, LeasedSlot, Peers, Placements, Route
from fleetmeter_producers.proxy.admission.pools import ModelLoad, Pools, Slot
from fleetmeter_producers.proxy.admission.queue import Gate
from fleetmeter_producers.proxy.admission.reservations import Reservations
from fleetmeter_producers.proxy.admission.slot_leases import SlotLeases
from fleetmeter_producers.proxy.admission.slot_search import Search, unreachable
from fleetmeter_producers.proxy.admission.token_bound import token_bound_of

# How long a proxy that cannot start without keys waits for the coordinator that has them.
FIRST_CONTACT_S = 10
FORMATS_WITHOUT_OUTPUT = ("embeddings", "rerank")


class FleetModel(NamedTuple):
    model: str
    provider: str
    nodes: tuple[str, ...]
    formats: frozenset[str]
    capabilities: tuple[str, ...]
    context_window: int | None


class Admission:
    """Decides whether each call may go, and where. Whatever turns a request away raises Refusal."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = JsonClient()
        self.link = CoordinatorLink(settings, self._client)
        self.pools = Pools(settings, on_contention=self.link.news.set)
        self.reservations = Reservations(self.link, settings.pool.queue_length_max)
        self.peers = Peers(self._client)
        self.avoided = Avoided()
        self._placements = Placements()
        self._leases = SlotLeases(self.pools, self._usable_for_peer)
        self._heartbeats = Heartbeats(
            self.link, self.pools, self.reservations, self.peers, self._placements, self._leases
        )
        self._beating: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Learn the policy, and refuse to listen beyond loopback unless it has keys."""
        host = self._settings.proxy.host
        give_up_at = monotonic() + FIRST_CONTACT_S
        await self._heartbeats.heartbeat()
        while self.link.named and not (is_loopback(host) or self.link.policy.keyed) and monotonic() < give_up_at:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            await self._heartbeats.heartbeat()
        try:
            if self.link.named and not self.link.knows_policy and not is_loopback(host):
                raise FleetmeterError(f"Cannot get the keys from {self.link.named.url}: {self._heartbeats.trouble}.")
            check_may_listen(host, keyed=self.link.policy.keyed)
        except FleetmeterError:
            await self._client.close()
            raise
        self._beating = asyncio.create_task(self._heartbeats.run())

    def listening_on(self, port: int) -> None:
        own_url = url_at(self._settings.proxy.host or "0.0.0.0", port)
        self._heartbeats.url = (self._settings.coordinator.advertise_url or own_url).rstrip("/")
        self.link.news.set()

    async def close(self) -> None:
        if self._beating is not None:
            self._beating.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._beating
            if self.link.in_touch:
                await self._heartbeats.heartbeat(leaving=True)
        await self.peers.close()
        await self._client.close()

    def deployment(self, deployments: Sequence[Deployment]) -> None:
        """Say what this proxy's own upstreams serve now."""
        self.pools.serve(deployments)
        self.link.news.set()

    def identify(self, headers: Headers) -> Caller:
        if LEASE_HEADER in headers:
            return self._leases.caller(headers[LEASE_HEADER].decode(errors="replace"))
        self._check_policy_known()
        return caller_of(headers, self.link.policy)

    def check_monitor(self, headers: Headers) -> None:
        self._check_policy_known()
        check_monitor(headers, self.link.policy)

    def check_data_rule(self, caller: Caller, deployment: Deployment) -> None:
        if not self.link.policy.allows(caller.tenant, deployment):
            raise self.link.policy.data_refusal(caller.tenant, deployment)

    async def serve_peer(self, headers: Headers, body: bytes) -> bytes:
        return await self._leases.serve(headers, body)

    def peers_serve(self, model: str, format: str) -> bool:
        return bool(self.peers.routes(model, format))

    def models(self, caller: Caller) -> list[FleetModel]:
        """The models that the caller may use. What a model can do is what it can do on every node that says."""
        by_model: dict[str, list[Deployment]] = {}
        for deployment in (*self.pools.deployments, *self.peers.deployments):
            if self.link.policy.allows(caller.tenant, deployment):
                by_model.setdefault(deployment.model, []).append(deployment)
        return [self._fleet_model(deployments) for deployments in by_model.values()]

    def loads(self) -> list[ModelLoad]:
        return self.pools.loads()

    def admit_at_once(self, caller: Caller, ask: Ask) -> "Ticket | None":
        """A ticket, if a slot is free and there is nobody to ask first. Most calls need no more."""
        policy = self.link.policy
        is_plain = not (
            caller.lease
            or caller.tenant in policy.budgets_by_tenant
            or caller.tenant in policy.providers_by_tenant
            or self.avoided
            or (caller.job and (len(ask.deployments) > 1 or self.peers.deployments))
        )
        if is_plain and (gate := self.pools.try_enter(ask.deployments)):
            return Ticket(self, caller, ask, gate, None)
        return None

    async def admit(self, caller: Caller, ask: Ask) -> "Ticket | Forward":
        if ticket := self.admit_at_once(caller, ask):
            return ticket
        if caller.lease and (lease := self._leases.claim(caller.lease)):
            if lease.reservation:
                self.reservations.open[lease.reservation.id] = lease.reservation
            self._placements.note(caller, ask.model, lease.gate.deployment.node)
            ticket = Ticket(self, caller, ask, lease.gate, lease.reservation)
            ticket.queued_s = monotonic() - lease.arrived
            return ticket
        return await self._place(caller, ask)

    def can_go_elsewhere(self, caller: Caller, ask: Ask) -> bool:
        deployments = self._allowed(caller.tenant, ask.deployments)
        return any(not self.avoided.has(deployment.upstream) for deployment in deployments) or bool(
            self._routes(caller, ask)
        )

    async def _place(self, caller: Caller, ask: Ask) -> "Ticket | Forward":
        deployments, possible = self._candidates(caller, ask)
        arrived = ask.arrived - caller.waited_s
        deadline = arrived + possible[0].queue_timeout_s
        reservation, covered = None, None
        if self.link.policy.budgets_for(caller.tenant, caller.job):
            reservation, covered = await self._reservation(caller, ask, possible, arrived=arrived, deadline=deadline)
            deployments = [deployment for deployment in deployments if deployment in covered]
        routes = partial(self._routes, caller, ask, covered)
        search = Search(self.pools, self.peers, caller, ask.model, deployments, routes, reservation, arrived, deadline)
        try:
            found = await search.run(self._placements.node_of(caller, ask.model))
        except BaseException:
            self.reservations.release(reservation)
            raise
        turn = (
            Forward(self, caller, ask, found, reservation)
            if isinstance(found, LeasedSlot)
            else Ticket(self, caller, ask, found, reservation)
        )
        policy = self.link.policy
        if not policy.allows(caller.tenant, found.deployment) or (
            not reservation and policy.budgets_for(caller.tenant, caller.job)
        ):
            # A data rule or a budget came while the call waited.
            self.reservations.release(reservation)
            turn.finish()
            return await self._place(caller, ask)
        self._placements.note(caller, ask.model, found.deployment.node)
        return turn

    async def _reservation(
        self, caller: Caller, ask: Ask, possible: list[Deployment], *, arrived: float, deadline: float
    ) -> tuple[Reservation, set[Deployment]]:
        """A reservation, and the deployments that it covers."""
        token_bound = token_bound_of(ask.body, generates=ask.format not in FORMATS_WITHOUT_OUTPUT)
        # A server may answer a name that it does not list with any model that it does, at that model's price.
        unlisted = {
            deployment.upstream
            for deployment in ask.deployments
            if deployment.is_local and deployment not in self.pools.deployments
        }
        deployments = possible + [
            deployment for deployment in self.pools.deployments if deployment.upstream in unlisted
        ]
        reservation, unpriced = await self.reservations.take(
            caller, token_bound, deployments, arrived=arrived, deadline=deadline
        )
        return reservation, set(possible) - unpriced

    def _candidates(self, caller: Caller, ask: Ask) -> tuple[list[Deployment], list[Deployment]]:
        """This proxy's deployments that the call may use, and those together with its peers'."""
        served = [
            *ask.deployments,
            *(o for route in self.peers.routes(ask.model, ask.format) for o in route.deployments),
        ]
        if not served:
            raise Refusal(404, "model_not_found", f"No node serves the model {ask.model!r} in this format.")
        if not self._allowed(caller.tenant, served):
            raise self.link.policy.data_refusal(caller.tenant, served[0])
        allowed = self._allowed(caller.tenant, ask.deployments)
        elsewhere = [deployment for route in self._routes(caller, ask) for deployment in route.deployments]
        deployments = [deployment for deployment in allowed if not self.avoided.has(deployment.upstream)]
        if not deployments and not elsewhere:
            # A server that was down a moment ago is a better bet than none.
            deployments = allowed
        if not deployments and not elsewhere:
            raise unreachable(ask.model)
        return deployments, deployments + elsewhere

    def _routes(self, caller: Caller, ask: Ask, covered: set[Deployment] | None = None) -> list[Route]:
        routes = self.peers.routes(ask.model, ask.format)
        # A peer's cloud account is no overflow for a model that is served here or on the fleet's own hardware.
        local_only = bool(ask.deployments) or any(
            deployment.is_local for route in routes for deployment in route.deployments
        )
        found = []
        for route in routes:
            deployments = [
                deployment
                for deployment in self._allowed(caller.tenant, route.deployments)
                if (deployment.is_local or not local_only) and (covered is None or deployment in covered)
            ]
            if deployments and not self.peers.is_avoided(usable := Route(route.peer, deployments)):
                found.append(usable)
        return found

    def _allowed(self, tenant: str, deployments: Sequence[Deployment]) -> list[Deployment]:
        return [deployment for deployment in deployments if self.link.policy.allows(tenant, deployment)]

    def _usable_for_peer(self, tenant: str, asked: Sequence[Deployment]) -> list[Deployment]:
        names = {(deployment.upstream, deployment.model) for deployment in asked}
        own = [deployment for deployment in self.pools.deployments if (deployment.upstream, deployment.model) in names]
        return [deployment for deployment in self._allowed(tenant, own) if not self.avoided.has(deployment.upstream)]

    def _fleet_model(self, deployments: Sequence[Deployment]) -> FleetModel:
        described = [self.link.policy.describe(deployment) for deployment in deployments]
        stated = [description.capabilities for description in described if description.capabilities] or [()]
        return FleetModel(
            model=deployments[0].model,
            provider=deployments[0].provider,
            nodes=tuple(sorted({deployment.node for deployment in deployments})),
            formats=frozenset().union(*(deployment.formats for deployment in deployments)),
            capabilities=tuple(name for name in stated[0] if all(name in others for others in stated)),
            context_window=min(filter(None, (description.context_window for description in described)), default=None),
        )

    def _check_policy_known(self) -> None:
        if not self.link.knows_policy:
            message = "This proxy cannot get the keys and budgets from the coordinator. Its log says why."
            raise Refusal(503, "edge_unavailable", message, retry_after_s=1)


class Ticket(Slot):
    """Permission to send a call to `deployment`. It must be finished, whatever becomes of the call."""

    __slots__ = ("_admission", "_ask", "_caller", "_open", "_reservation", "deployment", "queued_s")

    def __init__(
        self, admission: Admission, caller: Caller, ask: Ask, gate: Gate, reservation: Reservation | None
    ) -> None:
        super().__init__(admission.pools, gate)
        self._admission, self._caller, self._ask, self._reservation = admission, caller, ask.without_body(), reservation
        self._open = True
        self.deployment = gate.deployment
        self.queued_s = self.since - ask.arrived + caller.waited_s

    def finish(self, call: Call | None = None, throttle: Throttle | None = None) -> None:
        """Give the slot back, and count the events that were spooled for the call. Only the first finish counts."""
        if not self._open:
            return
        self._open = False
        if call is not None and self.deployment.credential is not None:
            self._admission.pools.credential(self.deployment.credential).observe(call, throttle)
        if self._reservation is not None:
            self._admission.reservations.settle(self._reservation.id, call)
        self.release()

    def reroute(self) -> bool:
        """The server could not be reached. If another could serve the call, finish, so that it can be admitted anew."""
        # Avoided for longer than the attempt took, so that two servers that hang cannot pass a call back and forth.
        self._admission.avoided.add(self.deployment.upstream, 4 * (monotonic() - self.since))
        if not self._admission.can_go_elsewhere(self._caller, self._ask):
            return False
        self.finish()
        return True


class Forward:
    """A slot on a peer. The peer records the call and settles its reservation."""

    def __init__(
        self, admission: Admission, caller: Caller, ask: Ask, leased: LeasedSlot, reservation: Reservation | None
    ) -> None:
        self._admission, self._caller, self._ask, self._leased, self._reservation = (
            admission,
            caller,
            ask,
            leased,
            reservation,
        )
        self._open = True
        self.url = leased.peer.url
        self.headers = {LEASE_HEADER: leased.id.encode()}

    def finish(self) -> None:
        if not self._open:
            return
        self._open = False
        # Not settled from here: that could free the money before the peer has reported the cost.
        if self._reservation is not None:
            self._admission.reservations.open.pop(self._reservation.id, None)
        # In case the call never got there.
        self._admission.peers.release(self._leased.peer, self._leased.id)

    def reroute(self) -> bool:
        self._admission.peers.avoided.add(self._leased.peer.id)
        self._admission.reservations.release(self._reservation)
        if not self._admission.can_go_elsewhere(self._caller, self._ask):
            return False
        self.finish()
        return True
