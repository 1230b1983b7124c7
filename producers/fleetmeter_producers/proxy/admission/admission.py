import asyncio
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from fleetmeter_core.events import Call, Throttle
from fleetmeter_core.offers import Offer
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.pools import Load, Pools, Slot


class Caller(NamedTuple):
    tenant: str
    job: str | None = None


class Ask(NamedTuple):
    model: str
    format: str
    offers: Sequence[Offer]
    body: bytes
    arrived: float


class FleetModel(NamedTuple):
    model: str
    provider: str
    nodes: tuple[str, ...]
    formats: frozenset[str]
    capabilities: tuple[str, ...]
    context_window: int | None


class Ticket:
    def __init__(self, pools: Pools, slot: Slot, queued_s: float) -> None:
        self._pools, self._slot, self._open = pools, slot, True
        self.offer = slot.gate.offer
        self.queued_s = queued_s

    def concurrency(self) -> float:
        return self._slot.concurrency()

    def finish(self, call: Call | None = None, throttle: Throttle | None = None) -> None:
        if self._open:
            self._open = False
            if call and self.offer.credential:
                self._pools.credential(self.offer.credential).observe(call, throttle)
            self._slot.release()

    def reroute(self) -> bool:
        return False


class Forward:
    url: str
    headers: dict[bytes, bytes]

    def finish(self) -> None: ...

    def reroute(self) -> bool:
        return False


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._pools = Pools(settings)
        self._offers: Sequence[Offer] = ()

    async def start(self) -> None: ...

    def listening_on(self, port: int) -> None: ...

    async def close(self) -> None: ...

    def offer(self, offers: Sequence[Offer]) -> None:
        self._offers = offers

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        return Caller(
            headers.get(b"x-fleetmeter-tenant", b"").decode() or "default",
            headers.get(b"x-fleetmeter-job", b"").decode() or None,
        )

    def check_monitor(self, headers: Mapping[bytes, bytes]) -> None: ...

    async def serve_peer(self, headers: Mapping[bytes, bytes], body: bytes) -> bytes:
        raise Refusal(404, "not_found", "No peers.")

    def peers_serve(self, model: str, format: str) -> bool:
        return False

    def check_data_rule(self, caller: Caller, offer: Offer) -> None: ...

    def models(self, caller: Caller) -> list[FleetModel]:
        return [
            FleetModel(o.model, o.provider, (o.node,), o.formats, o.capabilities, o.context_window)
            for o in self._offers
        ]

    def loads(self) -> list[Load]:
        waiting = self._pools.waiting()
        return [Load(o.node, o.provider, o.model, self._pools.running.get(o, 0), waiting[o]) for o in self._offers]

    async def admit(self, caller: Caller, ask: Ask) -> Ticket | Forward:
        if not ask.offers:
            raise Refusal(404, "model_not_found", f"No node serves the model {ask.model!r}.")
        gate = self._pools.try_enter(ask.offers)
        if gate is None:
            waiter = self._pools.join(caller.tenant, ask.offers)
            try:
                turn = await asyncio.wait_for(asyncio.shield(waiter.turn), ask.offers[0].queue_timeout_s)
            except BaseException as error:
                self._pools.abandon(waiter)
                if isinstance(error, TimeoutError):
                    raise Refusal(503, "queue_timeout", "No slot came free.", outcome="queue_timeout") from None
                raise
            if isinstance(turn, Refusal):
                raise turn
            gate = turn
        return Ticket(self._pools, Slot(self._pools, gate), monotonic() - ask.arrived)
