"""The smallest fleet that meets a latency target."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fleetmeter_core.capacity.simulation import WARM_UP_SHARE, Agents, Arrivals, Prediction, SimulatedCall, simulate
from fleetmeter_core.events.capacity import Profile

# A larger fleet is simulated as pools of this many nodes. One shared queue could only do better.
POOL_NODES_MAX = 8
NODES_MAX = 100_000
SIMULATED_CALLS_MIN = 2400
SIMULATED_CALLS_MAX = 16_000
# Enough for the calls in flight to turn over many times.
CALLS_PER_PLACE = 8
SLOT_CHOICES_MAX = 6
# The range of nodes is for hardware this much faster and slower than measured.
SPEED_DOUBT = 0.15
# Traffic that does not wait for its replies piles up without end on a fleet that is fuller.
UTILIZATION_MAX = 0.95


@dataclass(frozen=True)
class Workload:
    """The requests are sent in order, over and over."""

    requests: Sequence[SimulatedCall]
    source: Agents | Arrivals
    retry_rate: float = 0


@dataclass(frozen=True)
class Target:
    """Limits on p95 times, the queue included."""

    first_token_s: float
    latency_s: float = math.inf


@dataclass(frozen=True)
class Plan:
    nodes: int
    slots: int
    prediction: Prediction
    meets_target: bool


class Sizer:
    """`checkpoint` is called before each simulation, and may raise to end the search."""

    def __init__(self, profile: Profile, workload: Workload, checkpoint: Callable[[], None] = lambda: None) -> None:
        self._profile, self._workload, self._checkpoint = profile, workload, checkpoint

    def unloaded(self) -> Prediction:
        """Each call alone on a node, which no fleet can beat."""
        return simulate(self._profile, self._requests(places=1), Agents(1, 0), nodes=1, slots=1)

    def slot_choices(self) -> list[int]:
        """Measured levels, highest first."""
        levels = [level.concurrency for level in reversed(self._profile.levels)]
        return sorted({*levels[:: math.ceil(len(levels) / SLOT_CHOICES_MAX)], 1}, reverse=True)

    def plan(self, target: Target, nodes: int, slots: int, speed: float = 1) -> Plan:
        self._checkpoint()
        pool = min(nodes, POOL_NODES_MAX)
        source, share = _part_of(self._workload.source, pool / nodes)
        places = source.count if isinstance(source, Agents) else pool * slots
        found = simulate(self._profile, self._requests(places), source, nodes=pool, slots=slots, speed=speed)
        keeps_up = isinstance(source, Agents) or found.utilization <= UTILIZATION_MAX
        meets = keeps_up and found.first_token_p95_s <= target.first_token_s and found.latency_p95_s <= target.latency_s
        whole = replace(found, calls_per_second=found.calls_per_second / share, output_tps=found.output_tps / share)
        return Plan(nodes, slots, whole, meets)

    def best_on(self, target: Target, nodes: int, slot_choices: Sequence[int]) -> Plan:
        return min((self.plan(target, nodes, slots) for slots in slot_choices), key=_rank)

    def smallest(self, target: Target, slot_choices: Sequence[int], speed: float = 1, guess: int = 1) -> Plan | None:
        """The fewest nodes that meet the target, with the slots that are then quickest."""
        best: Plan | None = None
        for slots in slot_choices:
            start = self.plan(target, best.nodes if best else guess, slots, speed)
            if (start.meets_target or not best) and (found := self._fewest_nodes(target, start, speed)):
                best = min(found, best or found, key=_rank)
        return best

    def node_range(self, target: Target, plan: Plan) -> tuple[int, int | None]:
        """The nodes needed if speeds are better and worse than measured. None if slower nodes cannot do it."""
        faster, slower = (self.smallest(target, [plan.slots], 1 + sign * SPEED_DOUBT, plan.nodes) for sign in (1, -1))
        return min((faster or plan).nodes, plan.nodes), max(slower.nodes, plan.nodes) if slower else None

    def _fewest_nodes(self, target: Target, start: Plan, speed: float) -> Plan | None:
        too_few, enough = 0, start
        while not enough.meets_target:
            if enough.nodes >= NODES_MAX:
                return None
            too_few, enough = enough.nodes, self.plan(target, min(enough.nodes * 4, NODES_MAX), start.slots, speed)
        while enough.nodes - too_few > 1:
            middle = self.plan(target, (too_few + enough.nodes) // 2, start.slots, speed)
            if middle.meets_target:
                enough = middle
            else:
                too_few = middle.nodes
        return enough

    def _requests(self, places: int) -> list[SimulatedCall]:
        workload = self._workload
        each_once = math.ceil(len(workload.requests) / (1 - WARM_UP_SHARE))
        count = max(SIMULATED_CALLS_MIN, each_once, min(CALLS_PER_PLACE * places, SIMULATED_CALLS_MAX))
        # Every fleet meets the same retries, so that two plans differ only by their size.
        luck = random.Random(0)
        return [
            request._replace(retried=True) if luck.random() < workload.retry_rate else request
            for request in itertools.islice(itertools.cycle(workload.requests), count)
        ]


def varied(request: SimulatedCall, spread: float) -> list[SimulatedCall]:
    """Requests whose prompts and replies range evenly to `spread` either side of this one's."""
    luck = random.Random(0)
    factors = [[luck.uniform(1 - spread, 1 + spread) for _ in range(2)] for _ in range(1000)]
    return [
        SimulatedCall(
            max(round(request.prompt_tokens * prompt), 1),
            round(request.cached_tokens * prompt),
            max(round(request.output_tokens * reply), 1),
        )
        for prompt, reply in factors
    ]


def _part_of(source: Agents | Arrivals, share: float) -> tuple[Agents | Arrivals, float]:
    """About that share of the traffic, and the share that it really is."""
    if isinstance(source, Agents):
        count = math.ceil(round(source.count * share, 6))
        return Agents(count, source.think_s), count / source.count
    return Arrivals([gap_s / share for gap_s in source.gaps_s]), share


def _rank(plan: Plan) -> tuple[bool, int, float, int]:
    return not plan.meets_target, plan.nodes, round(plan.prediction.latency_p95_s, 2), plan.slots
