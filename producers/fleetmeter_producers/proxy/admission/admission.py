"""The way in for each call: who it is from, where it may go, and its turn."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.coordination import HEARTBEAT_INTERVAL_S, Reservation, ServerStatus, url_at
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.keys import Headers, check_may_listen
from fleetmeter_core.permits import Permit
from fleetmeter_core.policy import Limits
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.affinity import Affinity, cache_keys
from fleetmeter_producers.proxy.admission.callers import Ask, Caller, caller_of, check_monitor
from fleetmeter_producers.proxy.admission.client import JsonClient
from fleetmeter_producers.proxy.admission.heartbeats import Heartbeats
from fleetmeter_producers.proxy.admission.link import CoordinatorLink
from fleetmeter_producers.proxy.admission.peers import LEASE_HEADER, LeasedSlot, Peers, Route
from fleetmeter_producers.proxy.admission.pools import ModelLoad, Pools
from fleetmeter_producers.proxy.admission.rate_limits import RateLimits
from fleetmeter_producers.proxy.admission.reservations import Reservations
from fleetmeter_producers.proxy.admission.slot_leases import SlotLeases
from fleetmeter_producers.proxy.admission.slot_search import Choices, NoServer, Search
from fleetmeter_producers.proxy.admission.token_bound import further_models, token_bound_for
from fleetmeter_producers.proxy.admission.turns import Forward, Ticket
from fleetmeter_producers.wire.request import ModelRequest

# How long a proxy that cannot start without keys waits for the coordinator that has them.
FIRST_CONTACT_S = 10

# All of a deployment that decides the most that a call there can cost.
Tariff = tuple[str, str, str, bool, float]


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
        self._client = JsonClient(settings.coordinator.ca_file)
        self.link = CoordinatorLink(settings, self._client)
        self.pools = Pools(settings, on_contention=self.link.news.set, weight_of=self._weight_of)
        self.rate_limits = RateLimits(self.link)
        self.reservations = Reservations(self.link, settings.pool.queue_length_max)
        self.peers = Peers(self._client)
        self.affinity = Affinity()
        self.leases = SlotLeases(self.pools, lambda tenant, deployment: self.link.policy.allows(tenant, deployment))
        self._heartbeats = Heartbeats(self.link, self.pools, self.reservations, self.peers, self.affinity, self.leases)
        self._tasks: list[asyncio.Task[None]] = []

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
                raise FleetmeterError(f"Cannot get the keys from {self.link.address}: {self._heartbeats.trouble}.")
            check_may_listen(host, keyed=self.link.policy.keyed)
        except FleetmeterError:
            await self._client.close()
            raise
        self._tasks = [asyncio.create_task(self._heartbeats.run()), asyncio.create_task(self.rate_limits.run())]

    def listening_on(self, port: int) -> None:
        own_url = url_at(self._settings.proxy.host or "0.0.0.0", port, self._settings.proxy.scheme)
        self._heartbeats.url = (self._settings.coordinator.advertise_url or own_url).rstrip("/")
        self.link.news.set()

    def reconfigure(self, settings: Settings) -> None:
        """Calls follow the new settings from the next `serve` on."""
        self.pools.settings = settings
        self.reservations.waiting_max = settings.pool.queue_length_max

    async def close(self, *, leaving: bool = True) -> None:
        """A proxy that is not `leaving` has failed, and the fleet should miss it."""
        if self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            if self.link.in_touch:
                if self.link.policy.rate_limited_tenants:
                    await self.rate_limits.exchange()
                await self._heartbeats.heartbeat(leaving=leaving)
        await self.peers.close()
        await self._client.close()

    def serve(self, deployments: Sequence[Deployment], servers: Sequence[ServerStatus]) -> None:
        """Say what this proxy's own upstreams serve now, and how they are."""
        self.pools.serve(deployments, servers)
        self.link.news.set()

    def identify(self, headers: Headers) -> Caller:
        if LEASE_HEADER in headers:
            return self.leases.caller(headers)
        self.check_policy_known()
        return caller_of(headers, self.link.policy)

    def check_monitor(self, headers: Headers) -> None:
        self.check_policy_known()
        check_monitor(headers, self.link.policy)

    def check_access(self, caller: Caller, model: str, deployment: Deployment) -> None:
        if refusal := self._access_refusal(caller, model, deployment):
            raise refusal

    def is_rate_limited(self, caller: Caller) -> bool:
        policy = self.link.policy
        return caller.tenant in policy.rate_limited_tenants and any(
            limits.limits_rate for _, limits in policy.limits_for(caller.tenant, caller.key_id)
        )

    async def take_permit(self, caller: Caller, ask: Ask) -> Permit | None:
        """A permit must be given to `rate_limits.end`. A forwarded call has none: its first proxy holds it."""
        permit = Permit(id=ask.call_id, tenant=caller.tenant, key_id=caller.key_id)
        if caller.lease:
            ask.on_recorded = partial(self.rate_limits.count_for_peer, permit)
            return None
        # A call that could go nowhere uses up nothing.
        possible = self._possible(caller, ask)
        if any(limits.tpm for _, limits in self.link.policy.limits_for(caller.tenant, caller.key_id)):
            permit.input_tokens = ask.request.guess_input_tokens() or 0
            permit.output_tokens = token_bound_for(ask.request, possible).output_tokens
        await self.rate_limits.take(permit)
        ask.on_recorded = partial(self.rate_limits.count, permit)
        return permit

    async def serve_peer(self, headers: Headers, body: bytes) -> bytes:
        return await self.leases.serve(headers, body)

    def peers_serve(self, model: str, format: str) -> bool:
        return bool(self.peers.routes(model, format))

    def serves_format(self, format: str) -> bool:
        return any(format in deployment.formats for deployment in (*self.pools.deployments, *self.peers.deployments))

    def models(self, caller: Caller) -> list[FleetModel]:
        """The models that the caller may use. What a model can do is what it can do on every node that says."""
        by_model: dict[str, list[Deployment]] = {}
        for deployment in (*self.pools.deployments, *self.peers.deployments):
            for name in deployment.listed_names:
                if not self._access_refusal(caller, name, deployment):
                    by_model.setdefault(name, []).append(deployment)
        return [self._fleet_model(name, deployments) for name, deployments in by_model.items()]

    def loads(self) -> list[ModelLoad]:
        return self.pools.loads()

    def admit_at_once(self, caller: Caller, ask: Ask) -> Ticket | None:
        """A ticket, if a slot is free and there is nobody to ask first. Most calls need no more."""
        policy, request = self.link.policy, ask.request
        if (
            caller.lease
            or ask.tried
            or caller.tenant in policy.budgeted_tenants
            or caller.tenant in policy.restricted_tenants
            or (self.peers.deployments and self.peers.routes(request.model, request.format.name))
        ):
            return None
        deployments = ask.deployments()
        keys = cache_keys(caller, request) if len(deployments) > 1 else None
        gate = self.pools.try_enter(
            self.pools.ready(deployments), self.affinity.warm(keys, deployments) if keys else ()
        )
        if gate is None:
            return None
        if keys:
            self.affinity.note(keys, gate.deployment.server)
        return Ticket(self.pools, gate, self.reservations, None, ask.arrived, ask.on_recorded)

    async def admit(self, caller: Caller, ask: Ask) -> Ticket | Forward:
        if caller.lease and (lease := self.leases.claim(caller.lease)):
            if lease.gate.deployment in self.pools.deployments:
                if lease.reservation:
                    self.reservations.open[lease.reservation.id] = lease.reservation
                self.affinity.note(cache_keys(caller, ask.request), lease.gate.deployment.server)
                return Ticket(
                    self.pools, lease.gate, self.reservations, lease.reservation, lease.arrived, ask.on_recorded
                )
            # A reload has changed the server since the slot was kept.
            self.pools.leave(lease.gate)
            self.reservations.release(lease.reservation)
        while (turn := await self._place(caller, ask)) is None:
            pass
        return turn

    def can_go_elsewhere(self, caller: Caller, ask: Ask) -> bool:
        return bool(self._choices(caller, ask).all)

    async def _place(self, caller: Caller, ask: Ask) -> Ticket | Forward | None:
        """None if the rules or the servers changed while the call waited, so that it must begin again."""
        possible = self._possible(caller, ask)
        arrived = ask.arrived - caller.waited_s
        deadline = arrived + possible[0].queue_timeout_s
        reservation, covered = None, None
        if self.reservations.budgets_of(caller, ask.request.user):
            reservation, covered = await self._reservation(caller, ask, possible, arrived=arrived, deadline=deadline)
        keys, choices = cache_keys(caller, ask.request), partial(self._choices, caller, ask, covered)
        warm = self.affinity.warm(keys, possible)
        search = Search(
            self.pools, self.peers, caller, ask.request.model, choices, warm, reservation, arrived, deadline
        )
        try:
            found = await search.run()
        except BaseException as error:
            self.reservations.release(reservation)
            if isinstance(error, NoServer) and {*map(_tariff, self._possible(caller, ask))} - {*map(_tariff, possible)}:
                return None
            raise
        turn = (
            Forward(self.peers, found, self.reservations, reservation)
            if isinstance(found, LeasedSlot)
            else Ticket(self.pools, found, self.reservations, reservation, arrived, ask.on_recorded)
        )
        if (
            self._access_refusal(caller, ask.request.model, turn.deployment)
            or (not reservation and self.reservations.budgets_of(caller, ask.request.user))
            or (isinstance(turn, Ticket) and turn.deployment not in ask.deployments())
        ):
            turn.finish()
            return None
        self.affinity.note(keys, turn.deployment.server)
        return turn

    async def _reservation(
        self, caller: Caller, ask: Ask, possible: list[Deployment], *, arrived: float, deadline: float
    ) -> tuple[Reservation, set[Tariff]]:
        """A reservation, and the deployments that it covers."""
        deployments = possible + [other for each in ask.deployments() for other in self._stand_ins(each)]
        reservation, unpriced = await self.reservations.take(
            caller,
            token_bound_for(ask.request, deployments),
            deployments,
            arrived=arrived,
            deadline=deadline,
            call_id=ask.call_id,
            user=ask.request.user,
        )
        return reservation, {_tariff(deployment) for deployment in possible if deployment not in unpriced}

    def _possible(self, caller: Caller, ask: Ask) -> list[Deployment]:
        """Every deployment that the call may come to use, also those that rest now."""
        model = ask.request.model
        served = Choices(ask.deployments(), self.peers.routes(model, ask.request.format.name)).all
        if not served:
            raise Refusal(404, "model_not_found", f"No node serves the model {model!r} in this format.")
        if all(self._access_refusal(caller, model, deployment) for deployment in served):
            self.check_access(caller, model, served[0])
        if possible := self._permitted(caller, ask).all:
            if caller.tenant in self.link.policy.restricted_tenants and not all(each.is_local for each in possible):
                self._check_further_models(caller, ask.request)
            return possible
        raise NoServer(model)

    def _choices(self, caller: Caller, ask: Ask, covered: set[Tariff] | None = None) -> Choices:
        """Where the call may go now."""
        own, routes = self._permitted(caller, ask, covered)
        ready = Choices(self.pools.ready(own), [route for route in routes if self.peers.is_ready(route)])
        # A server that rests is a better bet than none, but only for a call's first send. That is what keeps
        # retries from multiplying an outage: once all servers rest, each call is sent once.
        if ready.own or ready.routes or ask.sends:
            return ready
        return Choices(own, [] if own else [route._replace(last_resort=True) for route in routes])

    def _permitted(self, caller: Caller, ask: Ask, covered: set[Tariff] | None = None) -> Choices:
        def permitted(deployments: Sequence[Deployment]) -> list[Deployment]:
            return [
                deployment
                for deployment in deployments
                if not self._access_refusal(caller, ask.request.model, deployment)
                and deployment.server not in ask.tried
                and (covered is None or _tariff(deployment) in covered)
            ]

        own, routes = ask.deployments(), self.peers.routes(ask.request.model, ask.request.format.name)
        # A peer's cloud account is no overflow for a model that is served here or on the fleet's own hardware.
        # It does stand in for an account of this proxy's that has failed the call.
        local_only = (bool(own) and not ask.tried) or any(each.is_local for each in Choices(own, routes).all)
        narrowed = (
            Route(peer, [each for each in permitted(deployments) if each.is_local or not local_only])
            for peer, deployments, _ in routes
            if not self.peers.avoided.has(peer.id)
        )
        return Choices(permitted(own), [route for route in narrowed if route.deployments])

    def _access_refusal(self, caller: Caller, model: str, deployment: Deployment) -> Refusal | None:
        policy = self.link.policy
        if caller.tenant not in policy.restricted_tenants:
            return None
        if not policy.allows(caller.tenant, deployment):
            return policy.data_refusal(caller.tenant, deployment)
        answering = (deployment, *self._stand_ins(deployment))
        for subject, limits in policy.limits_for(caller.tenant, caller.key_id):
            if not all(limits.lists(_names(each, model)) for each in answering):
                return _not_listed(subject, limits, model or deployment.model)
        return None

    def _check_further_models(self, caller: Caller, request: ModelRequest) -> None:
        for model in further_models(request):
            for subject, limits in self.link.policy.limits_for(caller.tenant, caller.key_id):
                if not limits.lists([model]):
                    raise _not_listed(subject, limits, model)

    def _stand_ins(self, deployment: Deployment) -> list[Deployment]:
        """A local server may answer a name that it does not list with any model that it does."""
        if not deployment.is_local or deployment in self.pools.deployments:
            return []
        return [each for each in self.pools.deployments if each.server == deployment.server]

    def _weight_of(self, tenant: str) -> float:
        return self.link.policy.weights_by_tenant.get(tenant, 1)

    def _fleet_model(self, name: str, deployments: Sequence[Deployment]) -> FleetModel:
        described = [self.link.policy.describe(deployment) for deployment in deployments]
        stated = [description.capabilities for description in described if description.capabilities] or [()]
        return FleetModel(
            model=name,
            provider=deployments[0].provider,
            nodes=tuple(sorted({deployment.node for deployment in deployments})),
            formats=frozenset().union(*(deployment.formats for deployment in deployments)),
            capabilities=tuple(name for name in stated[0] if all(name in others for others in stated)),
            context_window=min(filter(None, (description.context_window for description in described)), default=None),
        )

    def check_policy_known(self) -> None:
        if not self.link.knows_policy:
            message = "This proxy cannot get the keys and budgets from the coordinator. Its log says why."
            raise Refusal(503, "edge_unavailable", message, retry_after_s=1)


def _not_listed(subject: str, limits: Limits, model: str) -> Refusal:
    allowed = ", ".join(limits.models or ("none",))
    return Refusal(403, "model_not_allowed", f"{subject} may not use the model {model!r}. Allowed: {allowed}.")


def _names(deployment: Deployment, asked: str) -> tuple[str, ...]:
    """The names of what runs when a client asks for this one. An adapter does not go by its base model's name."""
    if not deployment.listed_as:
        return deployment.model, *deployment.aliases
    return (asked if asked in deployment.listed_as or asked in deployment.aliases else deployment.model,)


def _tariff(deployment: Deployment) -> Tariff:
    return deployment.provider, deployment.model, deployment.node, deployment.is_local, deployment.call_timeout_s
