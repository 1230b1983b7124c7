"""Every limit of this proxy, and the slots that calls hold under them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetmeter_core.offers import Offer
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.credential import Credential
from fleetmeter_producers.proxy.admission.queue import FairQueue, Gate, Limit, Waiter

# Units are counted in millionths, so that a fifth of 48 is a whole number too.
UNIT = 1_000_000
GATES_KEPT_MAX = 4096


class Load(NamedTuple):
    node: str
    provider: str
    model: str
    slots_in_use: int
    queue_depth: int


class Occupancy:
    """The number of calls on a node, summed over time. Two readings give the mean between them."""

    __slots__ = ("_call_seconds", "_calls", "_since")

    def __init__(self) -> None:
        self._calls = 0
        self._call_seconds = self._since = 0.0

    def change(self, calls: int, now: float) -> float:
        self._call_seconds += self._calls * (now - self._since)
        self._since = now
        self._calls += calls
        return self._call_seconds


class Pools:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.credentials: dict[str, Credential] = {}
        self.occupancy: defaultdict[tuple[str, bool], Occupancy] = defaultdict(Occupancy)
        self.running: dict[Offer, int] = {}
        self._gates: dict[Offer, Gate] = {}
        self._queues: dict[str, FairQueue] = {}
        # A limit lives as long as a gate or a running call refers to it.
        self._limits: WeakValueDictionary[tuple[str, ...], Limit] = WeakValueDictionary()

    def gate(self, offer: Offer) -> Gate:
        gate = self._gates.get(offer)
        if gate is None:
            if len(self._gates) >= GATES_KEPT_MAX:
                self._gates.clear()
            gate = self._gates[offer] = self._build_gate(offer)
        return gate

    def try_enter(self, offers: Sequence[Offer]) -> Gate | None:
        for offer in offers:
            gate = self.gate(offer)
            if gate.try_enter():
                return gate
        return None

    def join(self, tenant: str, offers: Sequence[Offer]) -> Waiter:
        waiter = Waiter(tenant, [self.gate(offer) for offer in offers])
        self.dispatch()
        return waiter

    def abandon(self, waiter: Waiter) -> None:
        """Take a call out of the queue, or give back the slot that came for it too late."""
        waiter.withdraw()
        if waiter.turn.done() and isinstance(gate := waiter.turn.result(), Gate):
            gate.leave()
        self.dispatch()

    def leave(self, gate: Gate) -> None:
        gate.leave()
        self.dispatch()

    def dispatch(self) -> None:
        for queue in self._queues.values():
            if queue.length:
                queue.dispatch()

    def waiting(self) -> Counter[Offer]:
        counts: Counter[Offer] = Counter()
        for queue in self._queues.values():
            for gate, count in queue.waiting():
                counts[gate.offer] += count
        return counts

    def credential(self, label: str) -> Credential:
        if label not in self.credentials:
            self.credentials[label] = Credential(self._settings.aimd, self.dispatch)
        return self.credentials[label]

    def _build_gate(self, offer: Offer) -> Gate:
        rule = self._settings.pool
        pool = self._limit(("node", offer.node), rule.units * UNIT)
        limits = []
        if offer.credential is None:
            units = pool.capacity // offer.slots if offer.slots else rule.local_call_units * UNIT
            server_slots = offer.server_slots
        else:
            units = rule.remote_call_units * UNIT
            server_slots = min(filter(None, (offer.slots, offer.server_slots)), default=None)
            limits.append(self.credential(offer.credential).limit)
        if server_slots:
            limits.append(self._limit(("server", offer.upstream), server_slots))
        if offer.model_slots:
            limits.append(self._limit(("model", offer.upstream, offer.model), offer.model_slots))
        name = f"node {offer.node}" if units else f"credential {offer.credential}"
        queue = self._queues.setdefault(name, FairQueue(name, rule.queue_length_max))
        return Gate(offer, queue, pool, units, tuple(limits))

    def _limit(self, key: tuple[str, ...], capacity: int) -> Limit:
        limit = self._limits.setdefault(key, Limit(capacity))
        limit.capacity = capacity
        return limit


class Slot:
    """One call's place at a gate, from when it is let in until it ends."""

    __slots__ = ("_call_seconds", "_occupancy", "_pools", "gate", "since")

    def __init__(self, pools: Pools, gate: Gate) -> None:
        offer = gate.offer
        self._pools = pools
        self.gate = gate
        self.since = monotonic()
        self._occupancy = pools.occupancy[offer.node, offer.credential is None]
        self._call_seconds = self._occupancy.change(+1, self.since)
        pools.running[offer] = pools.running.get(offer, 0) + 1

    def concurrency(self) -> float:
        now = monotonic()
        call_seconds = self._occupancy.change(0, now) - self._call_seconds
        return max(round(call_seconds / (now - self.since), 3), 1.0) if now > self.since else 1.0

    def release(self) -> None:
        self._occupancy.change(-1, monotonic())
        running, offer = self._pools.running, self.gate.offer
        if others := running.pop(offer) - 1:
            running[offer] = others
        self._pools.leave(self.gate)
