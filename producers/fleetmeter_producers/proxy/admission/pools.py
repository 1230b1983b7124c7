"""Every limit of this proxy, and the slots that calls hold under them."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from fleetmeter_core.coordination import Demand, NodeLoad, ServerStatus
from fleetmeter_core.deployments import Deployment, ServerId
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.credential import Credential
from fleetmeter_producers.proxy.admission.queue import FairQueue, Gate, Limit, Waiter
from fleetmeter_producers.proxy.admission.replicas import choose
from fleetmeter_producers.wire.figures import thousandths

# Units are counted in tiny parts, so that a seventh of 48 is as good as a whole number.
UNIT = 10**12
GATES_KEPT_MAX = 4096
UNLIMITED = 10**9
# The most that a heartbeat can report.
COUNT_MAX = 10**6


class ModelLoad(NamedTuple):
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
    def __init__(
        self, settings: Settings, on_contention: Callable[[], None], weight_of: Callable[[str], float] = lambda _: 1
    ) -> None:
        self.settings = settings
        self._on_contention, self._weight_of = on_contention, weight_of
        self.deployments: list[Deployment] = []
        self.credentials: dict[str, Credential] = {}
        self.occupancy: defaultdict[tuple[str, bool], Occupancy] = defaultdict(Occupancy)
        self.running: dict[Deployment, int] = {}
        self._servers: list[ServerStatus] = []
        self._unready: set[str] = set()
        # An ordered set.
        self._waiters: dict[Waiter, None] = {}
        self._gates: dict[Deployment, Gate] = {}
        # One gate for each distinct way into a node.
        self._gates_by_node: dict[str, dict[object, Gate]] = {}
        self._queues: dict[str, FairQueue] = {}
        # A limit lives as long as a gate or a running call refers to it.
        self._limits: WeakValueDictionary[tuple[str, ...], Limit] = WeakValueDictionary()

    def serve(self, deployments: Sequence[Deployment], servers: Sequence[ServerStatus]) -> None:
        """Take up a change in the servers, their health or the settings. Calls that wait follow it."""
        self.deployments, self._servers = list(deployments), list(servers)
        self._unready = {server.upstream for server in servers if server.state != "up"}
        # A server that was restarted with other slots has new limits, whether or not its deployments were seen before.
        self._gates = {deployment: self._build_gate(deployment) for deployment in deployments}
        self._gates_by_node = {}
        for gate in self._gates.values():
            self._gates_by_node.setdefault(gate.deployment.node, {})[gate.units, gate.limits] = gate
        for waiter in self._waiters:
            waiter.line_up()
        self.dispatch()

    def ready(self, deployments: Sequence[Deployment]) -> Sequence[Deployment]:
        """Those whose servers are up, and do not rest."""
        return [each for each in deployments if each.upstream not in self._unready] if self._unready else deployments

    def gate(self, deployment: Deployment) -> Gate:
        gate = self._gates.get(deployment)
        if gate is None:
            if len(self._gates) >= len(self.deployments) + GATES_KEPT_MAX:
                self._gates.clear()
            gate = self._gates[deployment] = self._build_gate(deployment)
        return gate

    def free_gate(self, deployments: Sequence[Deployment], warm: Sequence[ServerId] = ()) -> Gate | None:
        if len(deployments) == 1:
            gate = self.gate(deployments[0])
            return gate if gate.is_open() else None
        return choose([self.gate(deployment) for deployment in deployments], warm)

    def try_enter(self, deployments: Sequence[Deployment], warm: Sequence[ServerId] = ()) -> Gate | None:
        if gate := self.free_gate(deployments, warm):
            gate.enter()
        return gate

    @contextlib.contextmanager
    def join(
        self, tenant: str, deployments: Callable[[], Sequence[Deployment]], *, for_peer: bool = False
    ) -> Iterator[Waiter]:
        """Stand in the queue for the length of the block. A slot that came and was not taken is given back."""
        waiter = Waiter(
            tenant,
            self._weight_of(tenant),
            lambda: [self.gate(deployment) for deployment in deployments()],
            for_peer=for_peer,
        )
        self._waiters[waiter] = None
        firsts = (gate.deployment.credential for gate in waiter.gates if gate.queue.length == 1)
        if any(label and self.credentials[label].is_shared for label in firsts):
            self._on_contention()
        self.dispatch()
        try:
            yield waiter
        finally:
            del self._waiters[waiter]
            waiter.abandon()
            self.dispatch()

    def leave(self, gate: Gate) -> None:
        gate.leave()
        self.dispatch()

    def dispatch(self) -> None:
        for queue in self._queues.values():
            if queue.length:
                queue.dispatch()

    def loads(self) -> list[ModelLoad]:
        waiting = Counter(gate.deployment for gate in self._own_waiting())
        figures = {(deployment.node, deployment.provider, deployment.model): [0, 0] for deployment in self.deployments}
        for column, counts in enumerate((self.running, waiting)):
            for deployment, count in counts.items():
                # A made-up model name must not become a metric's label.
                if (key := (deployment.node, deployment.provider, deployment.model)) in figures:
                    figures[key][column] += count
        return [ModelLoad(*key, running, queued) for key, (running, queued) in figures.items()]

    def node_loads(self) -> dict[str, NodeLoad]:
        waiting = Counter(gate.deployment.node for gate in self._own_waiting())
        loads = {}
        for node, gates in self._gates_by_node.items():
            slots = _slots([gate for gate in gates.values() if gate.deployment.is_local])
            running = self.occupancy[node, slots is not None].calls
            loads[node] = NodeLoad(slots, running, waiting[node])
        return loads

    def server_statuses(self) -> list[ServerStatus]:
        empty = {label for label, credential in self.credentials.items() if credential.is_out_of_money}
        deployments = (gate.deployment for gates in self._gates_by_node.values() for gate in gates.values())
        refusing = {deployment.upstream for deployment in deployments if deployment.credential in empty}
        return [
            replace(
                server,
                slots_in_use=self._limits.get(("server", server.upstream), Limit(0)).used,
                out_of_money=server.upstream in refusing,
            )
            for server in self._servers
        ]

    def demands(self) -> dict[str, Demand]:
        if not self.credentials:
            return {}
        waiting = Counter(gate.deployment.credential for queue in self._queues.values() for _, gate in queue.waiting())
        return {label: Demand(it.limit.used, waiting[label], it.claim) for label, it in self.credentials.items()}

    def _own_waiting(self) -> Iterator[Gate]:
        """Each waiting call once, at the proxy that it came to, though it may stand at several gates."""
        for queue in self._queues.values():
            yield from (gate for waiter, gate in queue.waiting() if not waiter.for_peer and gate is waiter.gates[0])

    def credential(self, label: str) -> Credential:
        if label not in self.credentials:
            self.credentials[label] = Credential(self.settings.aimd, self.dispatch)
        return self.credentials[label]

    def _build_gate(self, deployment: Deployment) -> Gate:
        rule = self.settings.pool
        pool = self._limit(("node", deployment.node), rule.units * UNIT)
        limits = [
            self._limit(("server", deployment.upstream), deployment.slots or deployment.server_slots or UNLIMITED)
        ]
        if deployment.model_slots:
            limits.append(self._limit(("model", deployment.upstream, deployment.model), deployment.model_slots))
        units, name = 0, f"server {deployment.upstream}"
        if deployment.credential is not None:
            units, name = rule.remote_call_units * UNIT, f"credential {deployment.credential}"
            limits.append(self.credential(deployment.credential).limit)
        elif rule.holds(deployment):
            units = pool.capacity // deployment.slots if deployment.slots else rule.local_call_units * UNIT
        name = f"node {deployment.node}" if units else name
        queue = self._queues.setdefault(name, FairQueue(name, rule.queue_length_max))
        queue.length_max = rule.queue_length_max
        slots = rule.slots_of(deployment) or self.settings.aimd.cap_max
        # Calls keep their places at a gate that has not changed.
        known = self._gates.get(deployment)
        if known and (known.queue, known.units, known.slots) == (queue, units, slots):
            return known
        return Gate(deployment, queue, pool, units, tuple(limits), slots)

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
        in_pool = units_left // gate.units if gate.units else UNLIMITED
        count = min([in_pool, *(limit.capacity - taken[limit] for limit in gate.limits)])
        taken.update(dict.fromkeys(gate.limits, count))
        units_left -= count * gate.units
        slots += count
    return min(slots, COUNT_MAX)


class Slot:
    """One call's place at a gate, from when it is let in until it ends."""

    __slots__ = ("_call_seconds", "_occupancy", "_pools", "gate", "since")

    def __init__(self, pools: Pools, gate: Gate) -> None:
        deployment = gate.deployment
        self._pools = pools
        self.gate = gate
        self.since = monotonic()
        self._occupancy = pools.occupancy[deployment.node, deployment.credential is None]
        self._call_seconds = self._occupancy.change(+1, self.since)
        pools.running[deployment] = pools.running.get(deployment, 0) + 1

    def concurrency(self) -> float:
        now = monotonic()
        call_seconds = self._occupancy.change(0, now) - self._call_seconds
        return max(thousandths(call_seconds / (now - self.since)), 1.0) if now > self.since else 1.0

    def release(self) -> None:
        self._occupancy.change(-1, monotonic())
        running, deployment = self._pools.running, self.gate.deployment
        if others := running.pop(deployment) - 1:
            running[deployment] = others
        self._pools.leave(self.gate)
