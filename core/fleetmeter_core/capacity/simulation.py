"""Nodes behind one queue, call by call.

All the calls in one phase on one node advance at the same rate. So a phase keeps one count of the work done for
each, and a heap of the counts at which they finish, and an event costs the same however many calls run.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetmeter_core.events.capacity import Profile

# How much of its prompt an attempt has been through when its client gives up, here and in the probe.
ABANDONED_AT_SHARE = 0.8
# The first calls meet an empty fleet, so they are left out of the figures.
WARM_UP_SHARE = 0.25


class SimulatedCall(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # Whether its first attempt is abandoned, and it is sent again.
    retried: bool = False


@dataclass(frozen=True)
class Agents:
    """Each sends its next request `think_s` after its last reply."""

    count: int
    think_s: float


@dataclass(frozen=True)
class Arrivals:
    """Requests come after these gaps, whatever became of the earlier ones."""

    gaps_s: Sequence[float]


@dataclass(frozen=True)
class Prediction:
    """Times run from a request's first arrival, so they hold its queue and its abandoned attempt."""

    queued_p95_s: float
    first_token_p95_s: float
    latency_p95_s: float
    calls_per_second: float
    output_tps: float
    # The share of the slots' time that calls hold them.
    utilization: float


@dataclass(slots=True)
class _Call:
    request: SimulatedCall
    arrived_s: float
    waiting_since_s: float
    counted: bool
    attempt: int = 0
    queued_s: float = 0
    first_token_s: float = 0


@dataclass(slots=True)
class _Phase:
    done: float = 0
    rate: float = 0
    calls: list[tuple[float, int, _Call]] = field(default_factory=list)

    def next_end_s(self) -> float:
        return max(self.calls[0][0] - self.done, 0) / self.rate if self.calls and self.rate else math.inf


@dataclass(slots=True)
class _Node:
    prefill: _Phase = field(default_factory=_Phase)
    decode: _Phase = field(default_factory=_Phase)
    updated_s: float = 0


def speeds_at(profile: Profile, concurrency: float) -> tuple[float, float]:
    """Each call's prompt and decode speed. Past the highest level the total stays, and below the lowest each call's."""
    levels = profile.levels
    upper = next((level for level in levels if level.concurrency >= concurrency), None)
    if upper is None:
        share = levels[-1].concurrency / concurrency
        return levels[-1].prompt_tps * share, levels[-1].decode_tps * share
    lower = next((level for level in reversed(levels) if level.concurrency < concurrency), None)
    if lower is None:
        return upper.prompt_tps, upper.decode_tps
    # A step's time grows about evenly with the calls in it.
    part = (concurrency - lower.concurrency) / (upper.concurrency - lower.concurrency)
    return (
        1 / ((1 - part) / lower.prompt_tps + part / upper.prompt_tps),
        1 / ((1 - part) / lower.decode_tps + part / upper.decode_tps),
    )


def prompt_work(profile: Profile, request: SimulatedCall) -> float:
    """In tokens at the start of a context. Even a full cache hit leaves one."""
    tokens = max(request.prompt_tokens - request.cached_tokens, 1)
    return tokens * (1 + profile.prompt_drag * (request.prompt_tokens - tokens / 2))


def decode_work(profile: Profile, request: SimulatedCall) -> float:
    """The first token comes with the prompt."""
    tokens = max(request.output_tokens - 1, 0)
    return tokens * (1 + profile.decode_drag * (request.prompt_tokens + tokens / 2))


def retry_work(profile: Profile, request: SimulatedCall) -> float:
    """A server whose retries were not measured is taken to redo the whole prompt."""
    whole = prompt_work(profile, request._replace(cached_tokens=0))
    if profile.retry is None:
        return whole
    # The part that the first attempt never reached is left whatever the cache keeps. The rest of the cost is loss.
    unreached = 1 - ABANDONED_AT_SHARE
    lost = max(profile.retry.cost_ratio - unreached, 0) / ABANDONED_AT_SHARE
    left = unreached * prompt_work(profile, request)
    return left + lost * (whole - left)


def simulate(
    profile: Profile,
    requests: Sequence[SimulatedCall],
    source: Agents | Arrivals,
    *,
    nodes: int,
    slots: int,
    speed: float = 1,
) -> Prediction:
    """Send each request once, in order, to the node with the fewest calls. `speed` scales the profile."""
    return _Fleet(profile, requests, source, nodes, slots, speed).run()


def p95(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


class _Fleet:
    def __init__(
        self,
        profile: Profile,
        requests: Sequence[SimulatedCall],
        source: Agents | Arrivals,
        nodes: int,
        slots: int,
        speed: float,
    ) -> None:
        self._profile, self._requests, self._source, self._slots, self._speed = profile, requests, source, slots, speed
        self._nodes = [_Node() for _ in range(nodes)]
        self._running = [0] * nodes
        self._next_end_s = [math.inf] * nodes
        self._queue: deque[_Call] = deque()
        self._arrivals_s = list(self._first_arrivals_s())
        self._rates: dict[tuple[int, int], tuple[float, float]] = {}
        self._order = itertools.count()
        self._now_s = self._slot_s = 0.0
        self._sent = self._ended = self._output_tokens = 0
        self._times_s: list[tuple[float, float, float]] = []
        # Rates are taken from the end of the warm-up to the last arrival, after which the fleet only drains.
        self._warm_up = int(WARM_UP_SHARE * len(requests))
        self._marks: list[tuple[float, float, int, int]] = []

    def run(self) -> Prediction:
        while self._ended < len(self._requests):
            end_s = min(self._next_end_s)
            arriving = self._sent < len(self._requests) and self._arrivals_s and self._arrivals_s[0] < end_s
            now_s = heapq.heappop(self._arrivals_s) if arriving else end_s
            self._slot_s += sum(self._running) * (now_s - self._now_s)
            self._now_s = now_s
            if arriving:
                self._arrive()
            else:
                self._end_phase(self._next_end_s.index(end_s))
            while self._queue and (fewest := min(self._running)) < self._slots:
                self._start(self._queue.popleft(), self._running.index(fewest))
        steady = tuple(last - first for first, last in zip(*self._marks, strict=True))
        # A fleet that is swamped may end no call in that time.
        elapsed_s, slot_s, ended, output_tokens = steady if all(steady[:3]) else self._totals()
        queued_s, first_token_s, latency_s = map(p95, zip(*self._times_s, strict=True))
        utilization = slot_s / (elapsed_s * self._slots * len(self._nodes))
        return Prediction(queued_s, first_token_s, latency_s, ended / elapsed_s, output_tokens / elapsed_s, utilization)

    def _totals(self) -> tuple[float, float, int, int]:
        return self._now_s, self._slot_s, self._ended, self._output_tokens

    def _first_arrivals_s(self) -> Iterator[float]:
        source = self._source
        if isinstance(source, Agents):
            return (source.think_s * agent / source.count for agent in range(source.count))
        return itertools.accumulate(itertools.islice(itertools.cycle(source.gaps_s), len(self._requests)))

    def _arrive(self) -> None:
        if self._sent in (self._warm_up, len(self._requests) - 1):
            self._marks.append(self._totals())
        self._queue.append(_Call(self._requests[self._sent], self._now_s, self._now_s, self._sent >= self._warm_up))
        self._sent += 1

    def _start(self, call: _Call, index: int) -> None:
        call.queued_s += self._now_s - call.waiting_since_s
        if call.attempt:
            work = retry_work(self._profile, call.request)
        else:
            work = prompt_work(self._profile, call.request) * (ABANDONED_AT_SHARE if call.request.retried else 1)
        self._running[index] += 1
        self._enter(self._advance(index).prefill, call, work)
        self._schedule(index)

    def _end_phase(self, index: int) -> None:
        node = self._advance(index)
        if node.prefill.next_end_s() <= node.decode.next_end_s():
            call = heapq.heappop(node.prefill.calls)[2]
            if call.request.retried and not call.attempt:
                call.attempt, call.waiting_since_s = 1, self._now_s
                self._running[index] -= 1
                self._queue.append(call)
            else:
                call.first_token_s = self._now_s - call.arrived_s
                self._enter(node.decode, call, decode_work(self._profile, call.request))
        else:
            self._running[index] -= 1
            self._finish(heapq.heappop(node.decode.calls)[2])
        self._schedule(index)

    def _finish(self, call: _Call) -> None:
        self._ended += 1
        self._output_tokens += call.request.output_tokens
        if call.counted:
            self._times_s.append((call.queued_s, call.first_token_s, self._now_s - call.arrived_s))
        if isinstance(self._source, Agents):
            heapq.heappush(self._arrivals_s, self._now_s + self._source.think_s)

    def _enter(self, phase: _Phase, call: _Call, work: float) -> None:
        heapq.heappush(phase.calls, (phase.done + work, next(self._order), call))

    def _advance(self, index: int) -> _Node:
        node = self._nodes[index]
        elapsed_s, node.updated_s = self._now_s - node.updated_s, self._now_s
        node.prefill.done += node.prefill.rate * elapsed_s
        node.decode.done += node.decode.rate * elapsed_s
        return node

    def _schedule(self, index: int) -> None:
        node = self._nodes[index]
        mix = len(node.prefill.calls), len(node.decode.calls)
        if mix not in self._rates:
            self._rates[mix] = self._rates_for(*mix)
        node.prefill.rate, node.decode.rate = self._rates[mix]
        self._next_end_s[index] = self._now_s + min(node.prefill.next_end_s(), node.decode.next_end_s())

    def _rates_for(self, prefilling: int, decoding: int) -> tuple[float, float]:
        moving = 1 - self._profile.prefill_stall if prefilling else 1
        prompt_tps, _ = speeds_at(self._profile, prefilling + moving * decoding)
        _, decode_tps = speeds_at(self._profile, prefilling + decoding)
        return prompt_tps * self._speed, decode_tps * moving * self._speed
