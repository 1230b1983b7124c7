"""Every limit of this proxy, and the slots that calls hold under them."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetmeter_core.coordination import Demand, NodeLoad
from fleetmeter_core.deployments import Offer
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.credential import Credential
from fleetmeter_producers.proxy.admission.queue import FairQueue, Gate, Limit, Waiter

# Units are counted in tiny parts, so that a seventh of 48 is as good as a whole number.
UNIT = 10**12
GATES_KEPT_MAX = 4096


class Load(NamedTuple):
    node: str
    provider: str
    model: str
    slots_in_use: int
    queue_depth: int


class Occupancy:
    """The number of calls on a node, summed over time. Two readings give the mean between them."""

    __slots__ = ("_call_seconds", "_since", "calls")

    def __init__(self) -> None:
        self.calls = 0
        self._call_seconds = self._since = 0.0

    def change(self, calls: int, now: float) -> float:
        self._call_seconds += self.calls * (now - self._since)
        self._since = now
        self.calls += calls
        return self._call_seconds


class Pools:
    def __init__(self, settings: Settings, on_contention: Callable[[], None]) -> None:
        self._settings = settings
        self._on_contention = on_contention
        self.offers: list[Offer] = []
        self.credentials: dict[str, Credential] = {}
        self.occupancy: defaultdict[tuple[str, bool], Occupancy] = defaultdict(Occupancy)
        self.running: dict[Offer, int] = {}
        self._gates: dict[Offer, Gate] = {}
        # One gate for each distinct way into a node.
        self._gates_by_node: dict[str, dict[object, Gate]] = {}
        self._queues: dict[str, FairQueue] = {}
        # A limit lives as long as a gate or a running call refers to it.
        self._limits: WeakValueDictionary[tuple[str, ...], Limit] = WeakValueDictionary()

    def serve(self, offers: Sequence[Offer]) -> None:
        self.offers = list(offers)
        # A server that was restarted with other slots has new limits, whether or not its offers were seen before.
        self._gates = {offer: self._build_gate(offer) for offer in offers}
        self._gates_by_node = {}
        for gate in self._gates.values():
            self._gates_by_node.setdefault(gate.offer.node, {})[gate.units, gate.limits] = gate
        self.dispatch()

    def gate(self, offer: Offer) -> Gate:
        gate = self._gates.get(offer)
        if gate is None:
            if len(self._gates) >= len(self.offers) + GATES_KEPT_MAX:
                self._gates.clear()
            gate = self._gates[offer] = self._build_gate(offer)
        return gate

    def try_enter(self, offers: Sequence[Offer]) -> Gate | None:
        for offer in offers:
            gate = self.gate(offer)
            if gate.try_enter():
                return gate
        return None

    @contextlib.contextmanager
    def join(self, tenant: str, offers: Sequence[Offer], *, for_peer: bool = False) -> Iterator[Waiter]:
        """Stand in the queue for the length of the block. A slot that came and was not taken is given back."""
        waiter = Waiter(tenant, [self.gate(offer) for offer in offers], for_peer=for_peer)
        firsts = (gate.offer.credential for gate in waiter.gates if gate.queue.length == 1)
        if any(label and self.credentials[label].is_shared for label in firsts):
            self._on_contention()
        self.dispatch()
        try:
            yield waiter
        finally:
            waiter.abandon()
            self.dispatch()

    def leave(self, gate: Gate) -> None:
        gate.leave()
        self.dispatch()

    def dispatch(self) -> None:
        for queue in self._queues.values():
            if queue.length:
                queue.dispatch()

    def loads(self) -> list[Load]:
        waiting = Counter(gate.offer for gate in self._own_waiting())
        figures = {(offer.node, offer.provider, offer.model): [0, 0] for offer in self.offers}
        for column, counts in enumerate((self.running, waiting)):
            for offer, count in counts.items():
                # A made-up model name must not become a metric's label.
                if (key := (offer.node, offer.provider, offer.model)) in figures:
                    figures[key][column] += count
        return [Load(*key, running, queued) for key, (running, queued) in figures.items()]

    def node_loads(self) -> dict[str, NodeLoad]:
        waiting = Counter(gate.offer.node for gate in self._own_waiting())
        loads = {}
        for node, gates in self._gates_by_node.items():
            slots = _slots([gate for gate in gates.values() if gate.offer.is_local])
            running = self.occupancy[node, slots is not None].calls
            loads[node] = NodeLoad(slots, running, waiting[node])
        return loads

    def demands(self) -> dict[str, Demand]:
        if not self.credentials:
            return {}
        waiting = Counter(gate.offer.credential for queue in self._queues.values() for _, gate in queue.waiting())
        return {label: Demand(it.limit.used, waiting[label], it.claim) for label, it in self.credentials.items()}

    def _own_waiting(self) -> Iterator[Gate]:
        """Each waiting call once, at the proxy that it came to, though it may stand at several gates."""
        for queue in self._queues.values():
            yield from (gate for waiter, gate in queue.waiting() if not waiter.for_peer and gate is waiter.gates[0])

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


def _slots(gates: Sequence[Gate]) -> int | None:
    """How many calls fit on a node at once, the smallest first."""
    if not gates:
        return None
    units_left = gates[0].pool.capacity
    taken: Counter[Limit] = Counter()
    slots = 0
    for gate in sorted(gates, key=lambda gate: gate.units):
        count = min([units_left // gate.units, *(limit.capacity - taken[limit] for limit in gate.limits)])
        taken.update(dict.fromkeys(gate.limits, count))
        units_left -= count * gate.units
        slots += count
    return slots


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
