"""Limits, the gates that calls pass through them by, and the fair queue in front of the gates."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.refusal import Refusal

_arrivals, _turns = itertools.count(), itertools.count(1)


@dataclass(eq=False)
class Limit:
    capacity: int
    used: int = 0
    # Orders servers by when each last got a call.
    last_turn: int = 0


@dataclass(eq=False, slots=True)
class Gate:
    """The way to one deployment. A call takes `units` of the node's pool, and one of each other limit."""

    deployment: Deployment
    queue: FairQueue
    pool: Limit
    units: int
    # The first is the server's own.
    limits: tuple[Limit, ...]
    # How many calls it would let in if it were alone, against which its load is measured.
    slots: int

    @property
    def server(self) -> Limit:
        return self.limits[0]

    def has_slot(self) -> bool:
        for limit in self.limits:  # noqa: SIM110 - all() over a generator costs every call half a microsecond more
            if limit.used >= limit.capacity:
                return False
        return True

    def has_units(self) -> bool:
        return not self.units or self.pool.used + self.units <= self.pool.capacity

    def is_open(self) -> bool:
        """Whether a place is free that no waiting call is due."""
        return self.has_slot() and (not self.units or (self.has_units() and not self.queue.saving_units))

    def enter(self) -> None:
        self.limits[0].last_turn = next(_turns)
        self.pool.used += self.units
        for limit in self.limits:
            limit.used += 1

    def leave(self) -> None:
        self.pool.used -= self.units
        for limit in self.limits:
            limit.used -= 1


class Waiter:
    """A call that waits at several gates at once. `turn` gives the one that it has entered, or why it must go."""

    def __init__(self, tenant: str, weight: float, find_gates: Callable[[], Sequence[Gate]], *, for_peer: bool) -> None:
        self.tenant = tenant
        self.weight = weight
        self.for_peer = for_peer
        self._taken = False
        self.arrival = next(_arrivals)
        self.turn: asyncio.Future[Gate | Refusal] = asyncio.get_running_loop().create_future()
        self.gates: list[Gate] = []
        self._find_gates = find_gates
        self.line_up()

    def line_up(self) -> None:
        """Stand at the gates that the call may use now. It keeps its place at those where it stood already."""
        if self.turn.done():
            return
        try:
            gates = self._find_gates()
        except Refusal as refusal:
            self.end(refusal)
            return
        before = self.gates
        for gate in before:
            if gate not in gates:
                gate.queue.remove(self, gate)
        self.gates = [gate for gate in gates if gate in before or gate.queue.add(self, gate)]
        if gates and not self.gates:
            self.end(gates[0].queue.full_refusal())

    def take(self) -> Gate | None:
        """The gate that the call has entered, if it has. Leaving it is then the caller's task."""
        if not self.turn.done():
            return None
        turn = self.turn.result()
        if isinstance(turn, Refusal):
            raise turn
        self._taken = True
        return turn

    def end(self, turn: Gate | Refusal) -> None:
        self._withdraw()
        self.turn.set_result(turn)

    def abandon(self) -> None:
        self._withdraw()
        if not self._taken and self.turn.done() and isinstance(gate := self.turn.result(), Gate):
            gate.leave()

    def _withdraw(self) -> None:
        for gate in self.gates:
            gate.queue.remove(self, gate)
        self.gates = []


class FairQueue:
    """The calls that wait for a server, pool or credential. Tenants take turns, and each one's calls keep order.

    This is stride scheduling: a tenant's next turn is due 1 / weight after its last, on a clock that only turns move.
    """

    def __init__(self, name: str, length_max: int) -> None:
        self.name = name
        # True while the call whose turn it is lacks only units. Smaller calls may not pass it, or it would starve.
        self.saving_units = False
        self.length = 0
        self.length_max = length_max
        # By tenant, in the order that settles ties. The innermost dict is an ordered set.
        self._lines: dict[str, dict[Gate, dict[Waiter, None]]] = {}
        self._due: dict[str, float] = {}
        self._clock = 0.0

    def add(self, waiter: Waiter, gate: Gate) -> bool:
        if self.length >= self.length_max and not self._make_room_for(waiter.tenant):
            return False
        self._lines.setdefault(waiter.tenant, {}).setdefault(gate, {})[waiter] = None
        self._due.setdefault(waiter.tenant, self._clock + 1 / waiter.weight)
        self.length += 1
        return True

    def remove(self, waiter: Waiter, gate: Gate) -> None:
        lines = self._lines[waiter.tenant]
        del lines[gate][waiter]
        if not lines[gate]:
            del lines[gate]
        if not lines:
            del self._lines[waiter.tenant], self._due[waiter.tenant]
        self.length -= 1
        if not self.length:
            self.saving_units = False

    def dispatch(self) -> None:
        """Let in every waiting call that now has room."""
        while due := next(self._heads_with_a_slot(), None):
            waiter, gate = due
            self.saving_units = not gate.has_units()
            if self.saving_units:
                return
            gate.enter()
            self._clock = max(self._clock, self._due[waiter.tenant])
            self._due[waiter.tenant] = self._clock + 1 / waiter.weight
            self._lines[waiter.tenant] = self._lines.pop(waiter.tenant)
            waiter.end(gate)
        self.saving_units = False

    def waiting(self) -> Iterator[tuple[Waiter, Gate]]:
        return ((waiter, gate) for lines in self._lines.values() for gate, line in lines.items() for waiter in line)

    def full_refusal(self) -> Refusal:
        message = f"The queue for {self.name} is full, with {self.length_max} calls waiting. Try again shortly."
        return Refusal(429, "queue_full", message, retry_after_s=1)

    def _heads_with_a_slot(self) -> Iterator[tuple[Waiter, Gate]]:
        for tenant in sorted(self._lines, key=self._due.__getitem__):
            heads = [(next(iter(line)), gate) for gate, line in self._lines[tenant].items() if gate.has_slot()]
            if heads:
                yield min(heads, key=lambda head: head[0].arrival)

    def _make_room_for(self, tenant: str) -> bool:
        """Turn away the newest call of the tenant with the most, so that one tenant cannot shut the others out."""
        lengths = {name: sum(map(len, lines.values())) for name, lines in self._lines.items()}
        longest = max(lengths, key=lengths.__getitem__, default=None)
        if longest is None or lengths[longest] <= lengths.get(tenant, 0) + 1:
            return False
        tails = (next(reversed(line)) for line in self._lines[longest].values())
        max(tails, key=lambda waiter: waiter.arrival).end(self.full_refusal())
        return True
