"""The way in for each call, and the turn that it gets: a ticket here, or a slot on a peer."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.coordination import SYNC_INTERVAL_S, Hold, url_at
from fleetmeter_core.deployments import Offer
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.traffic import Call, Throttle
from fleetmeter_core.keys import Headers, check_may_listen
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.callers import Ask, Caller, caller_of, check_monitor
from fleetmeter_producers.proxy.admission.client import JsonClient
from fleetmeter_producers.proxy.admission.heartbeats import Reporter
from fleetmeter_producers.proxy.admission.link import EdgeLink
from fleetmeter_producers.proxy.admission.peers import RESERVATION_HEADER, Avoided, Peers, Placements, Reserved, Route
from fleetmeter_producers.proxy.admission.pools import Load, Pools, Slot
from fleetmeter_producers.proxy.admission.queue import Gate
from fleetmeter_producers.proxy.admission.reservations import Holds
from fleetmeter_producers.proxy.admission.slot_leases import Reservations
from fleetmeter_producers.proxy.admission.slot_search import Search, unreachable
from fleetmeter_producers.proxy.admission.token_bound import extent_of

# How long a proxy that cannot start without keys waits for the edge that has them.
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
        self.link = EdgeLink(settings, self._client)
        self.pools = Pools(settings, on_contention=self.link.news.set)
        self.holds = Holds(self.link, settings.pool.queue_length_max)
        self.peers = Peers(self._client)
        self.avoided = Avoided()
        self._placements = Placements()
        self._reservations = Reservations(self.pools, self._usable_for_peer)
        self._reporter = Reporter(self.link, self.pools, self.holds, self.peers, self._placements, self._reservations)
        self._reporting: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Learn the policy, and refuse to listen beyond loopback unless it has keys."""
        host = self._settings.proxy.host
        give_up_at = monotonic() + FIRST_CONTACT_S
        await self._reporter.report()
        while self.link.named and not (is_loopback(host) or self.link.policy.keyed) and monotonic() < give_up_at:
            await asyncio.sleep(SYNC_INTERVAL_S)
            await self._reporter.report()
        try:
            if self.link.named and not self.link.knows_policy and not is_loopback(host):
                raise FleetmeterError(f"Cannot get the keys from {self.link.named.url}: {self._reporter.trouble}.")
            check_may_listen(host, keyed=self.link.policy.keyed)
        except FleetmeterError:
            await self._client.close()
            raise
        self._reporting = asyncio.create_task(self._reporter.run())

    def listening_on(self, port: int) -> None:
        own_url = url_at(self._settings.proxy.host or "0.0.0.0", port)
        self._reporter.url = (self._settings.edge.advertise_url or own_url).rstrip("/")
        self.link.news.set()

    async def close(self) -> None:
        if self._reporting is not None:
            self._reporting.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._reporting
            if self.link.in_touch:
                await self._reporter.report(leaving=True)
        await self.peers.close()
        await self._client.close()

    def offer(self, offers: Sequence[Offer]) -> None:
        """Say what this proxy's own upstreams serve now."""
        self.pools.serve(offers)
        self.link.news.set()

    def identify(self, headers: Headers) -> Caller:
        if RESERVATION_HEADER in headers:
            return self._reservations.caller(headers[RESERVATION_HEADER].decode(errors="replace"))
        self._check_policy_known()
        return caller_of(headers, self.link.policy)

    def check_monitor(self, headers: Headers) -> None:
        self._check_policy_known()
        check_monitor(headers, self.link.policy)

    def check_data_rule(self, caller: Caller, offer: Offer) -> None:
        if not self.link.policy.allows(caller.tenant, offer):
            raise self.link.policy.data_refusal(caller.tenant, offer)

    async def serve_peer(self, headers: Headers, body: bytes) -> bytes:
        return await self._reservations.serve(headers, body)

    def peers_serve(self, model: str, format: str) -> bool:
        return bool(self.peers.routes(model, format))

    def models(self, caller: Caller) -> list[FleetModel]:
        """The models that the caller may use. What a model can do is what it can do on every node that says."""
        by_model: dict[str, list[Offer]] = {}
        for offer in (*self.pools.offers, *self.peers.offers):
            if self.link.policy.allows(caller.tenant, offer):
                by_model.setdefault(offer.model, []).append(offer)
        return [self._fleet_model(offers) for offers in by_model.values()]

    def loads(self) -> list[Load]:
        return self.pools.loads()

    def admit_at_once(self, caller: Caller, ask: Ask) -> "Ticket | None":
        """A ticket, if a slot is free and there is nobody to ask first. Most calls need no more."""
        policy = self.link.policy
        is_plain = not (
            caller.reservation
            or caller.tenant in policy.budgets_by_tenant
            or caller.tenant in policy.providers_by_tenant
            or self.avoided
            or (caller.job and (len(ask.offers) > 1 or self.peers.offers))
        )
        if is_plain and (gate := self.pools.try_enter(ask.offers)):
            return Ticket(self, caller, ask, gate, None)
        return None

    async def admit(self, caller: Caller, ask: Ask) -> "Ticket | Forward":
        if ticket := self.admit_at_once(caller, ask):
            return ticket
        if caller.reservation and (reservation := self._reservations.claim(caller.reservation)):
            if reservation.hold:
                self.holds.open[reservation.hold.id] = reservation.hold
            self._placements.note(caller, ask.model, reservation.gate.offer.node)
            ticket = Ticket(self, caller, ask, reservation.gate, reservation.hold)
            ticket.queued_s = monotonic() - reservation.arrived
            return ticket
        return await self._place(caller, ask)

    def can_go_elsewhere(self, caller: Caller, ask: Ask) -> bool:
        offers = self._allowed(caller.tenant, ask.offers)
        return any(not self.avoided.has(offer.upstream) for offer in offers) or bool(self._routes(caller, ask))

    async def _place(self, caller: Caller, ask: Ask) -> "Ticket | Forward":
        offers, possible = self._candidates(caller, ask)
        arrived = ask.arrived - caller.waited_s
        deadline = arrived + possible[0].queue_timeout_s
        hold, covered = None, None
        if self.link.policy.budgets_for(caller.tenant, caller.job):
            hold, covered = await self._hold(caller, ask, possible, arrived=arrived, deadline=deadline)
            offers = [offer for offer in offers if offer in covered]
        routes = partial(self._routes, caller, ask, covered)
        search = Search(self.pools, self.peers, caller, ask.model, offers, routes, hold, arrived, deadline)
        try:
            found = await search.run(self._placements.node_of(caller, ask.model))
        except BaseException:
            self.holds.release(hold)
            raise
        turn = (
            Forward(self, caller, ask, found, hold)
            if isinstance(found, Reserved)
            else Ticket(self, caller, ask, found, hold)
        )
        policy = self.link.policy
        if not policy.allows(caller.tenant, found.offer) or (
            not hold and policy.budgets_for(caller.tenant, caller.job)
        ):
            # A data rule or a budget came while the call waited.
            self.holds.release(hold)
            turn.finish()
            return await self._place(caller, ask)
        self._placements.note(caller, ask.model, found.offer.node)
        return turn

    async def _hold(
        self, caller: Caller, ask: Ask, possible: list[Offer], *, arrived: float, deadline: float
    ) -> tuple[Hold, set[Offer]]:
        """A hold, and the offers that it covers."""
        extent = extent_of(ask.body, generates=ask.format not in FORMATS_WITHOUT_OUTPUT)
        # A server may answer a name that it does not list with any model that it does, at that model's price.
        unlisted = {offer.upstream for offer in ask.offers if offer.is_local and offer not in self.pools.offers}
        offers = possible + [offer for offer in self.pools.offers if offer.upstream in unlisted]
        hold, unpriced = await self.holds.take(caller, extent, offers, arrived=arrived, deadline=deadline)
        return hold, set(possible) - unpriced

    def _candidates(self, caller: Caller, ask: Ask) -> tuple[list[Offer], list[Offer]]:
        """This proxy's offers that the call may use, and those together with its peers'."""
        served = [*ask.offers, *(o for route in self.peers.routes(ask.model, ask.format) for o in route.offers)]
        if not served:
            raise Refusal(404, "model_not_found", f"No node serves the model {ask.model!r} in this format.")
        if not self._allowed(caller.tenant, served):
            raise self.link.policy.data_refusal(caller.tenant, served[0])
        allowed = self._allowed(caller.tenant, ask.offers)
        elsewhere = [offer for route in self._routes(caller, ask) for offer in route.offers]
        offers = [offer for offer in allowed if not self.avoided.has(offer.upstream)]
        if not offers and not elsewhere:
            # A server that was down a moment ago is a better bet than none.
            offers = allowed
        if not offers and not elsewhere:
            raise unreachable(ask.model)
        return offers, offers + elsewhere

    def _routes(self, caller: Caller, ask: Ask, covered: set[Offer] | None = None) -> list[Route]:
        routes = self.peers.routes(ask.model, ask.format)
        # A peer's cloud account is no overflow for a model that is served here or on the fleet's own hardware.
        local_only = bool(ask.offers) or any(offer.is_local for route in routes for offer in route.offers)
        found = []
        for route in routes:
            offers = [
                offer
                for offer in self._allowed(caller.tenant, route.offers)
                if (offer.is_local or not local_only) and (covered is None or offer in covered)
            ]
            if offers and not self.peers.is_avoided(usable := Route(route.peer, offers)):
                found.append(usable)
        return found

    def _allowed(self, tenant: str, offers: Sequence[Offer]) -> list[Offer]:
        return [offer for offer in offers if self.link.policy.allows(tenant, offer)]

    def _usable_for_peer(self, tenant: str, asked: Sequence[Offer]) -> list[Offer]:
        names = {(offer.upstream, offer.model) for offer in asked}
        own = [offer for offer in self.pools.offers if (offer.upstream, offer.model) in names]
        return [offer for offer in self._allowed(tenant, own) if not self.avoided.has(offer.upstream)]

    def _fleet_model(self, offers: Sequence[Offer]) -> FleetModel:
        described = [self.link.policy.describe(offer) for offer in offers]
        stated = [description.capabilities for description in described if description.capabilities] or [()]
        return FleetModel(
            model=offers[0].model,
            provider=offers[0].provider,
            nodes=tuple(sorted({offer.node for offer in offers})),
            formats=frozenset().union(*(offer.formats for offer in offers)),
            capabilities=tuple(name for name in stated[0] if all(name in others for others in stated)),
            context_window=min(filter(None, (description.context_window for description in described)), default=None),
        )

    def _check_policy_known(self) -> None:
        if not self.link.knows_policy:
            message = "This proxy cannot get the keys and budgets from the edge. Its log says why."
            raise Refusal(503, "edge_unavailable", message, retry_after_s=1)


class Ticket(Slot):
    """Leave to send a call to `offer`. It must be finished, whatever becomes of the call."""

    __slots__ = ("_admission", "_ask", "_caller", "_hold", "_open", "offer", "queued_s")

    def __init__(self, admission: Admission, caller: Caller, ask: Ask, gate: Gate, hold: Hold | None) -> None:
        super().__init__(admission.pools, gate)
        self._admission, self._caller, self._ask, self._hold = admission, caller, ask.without_body(), hold
        self._open = True
        self.offer = gate.offer
        self.queued_s = self.since - ask.arrived + caller.waited_s

    def finish(self, call: Call | None = None, throttle: Throttle | None = None) -> None:
        """Give the slot back, and count the events that were spooled for the call. Only the first finish counts."""
        if not self._open:
            return
        self._open = False
        if call is not None and self.offer.credential is not None:
            self._admission.pools.credential(self.offer.credential).observe(call, throttle)
        if self._hold is not None:
            self._admission.holds.settle(self._hold.id, call)
        self.release()

    def reroute(self) -> bool:
        """The server could not be reached. If another could serve the call, finish, so that it can be admitted anew."""
        # Avoided for longer than the attempt took, so that two servers that hang cannot pass a call back and forth.
        self._admission.avoided.add(self.offer.upstream, 4 * (monotonic() - self.since))
        if not self._admission.can_go_elsewhere(self._caller, self._ask):
            return False
        self.finish()
        return True


class Forward:
    """A slot on a peer. The peer records the call and settles its hold."""

    def __init__(self, admission: Admission, caller: Caller, ask: Ask, reserved: Reserved, hold: Hold | None) -> None:
        self._admission, self._caller, self._ask, self._reserved, self._hold = admission, caller, ask, reserved, hold
        self._open = True
        self.url = reserved.peer.url
        self.headers = {RESERVATION_HEADER: reserved.id.encode()}

    def finish(self) -> None:
        if not self._open:
            return
        self._open = False
        # Not settled from here: that could free the money before the peer has reported the cost.
        if self._hold is not None:
            self._admission.holds.open.pop(self._hold.id, None)
        # In case the call never got there.
        self._admission.peers.release(self._reserved.peer, self._reserved.id)

    def reroute(self) -> bool:
        self._admission.peers.avoided.add(self._reserved.peer.id)
        self._admission.holds.release(self._hold)
        if not self._admission.can_go_elsewhere(self._caller, self._ask):
            return False
        self.finish()
        return True
