"""Nodes behind one queue, call by call.

All the calls in one phase on one node advance at the same rate. So a phase keeps one count of the work done for
each, and a heap of the counts at which they finish, and an event costs the same however many calls run. A prompt counts
in the seconds that it would take alone, and a reply in steps.
"""

import heapq
import itertools
import math
import random
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from fleetmeter_core.events.capacity import Profile
from fleetmeter_core.work import Work, decode_seconds, prompt_seconds, work_of

# How much of its prompt an attempt has been through when its client gives up, here and in the probe.
ABANDONED_AT_SHARE = 0.8
# The first calls meet an empty fleet, so they are left out of the figures.
WARM_UP_SHARE = 0.25
# Pauses range this share either way. With equal ones, agents would fall into step, which real ones do not.
PAUSE_SPREAD = 0.5


class SimulatedCall(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # Whether its first attempt is abandoned, and it is sent again.
    retried: bool = False

    @property
    def work(self) -> Work:
        # Even a full cache hit leaves one token to process.
        prompt_tokens = max(self.prompt_tokens, 1)
        return work_of(prompt_tokens, min(self.cached_tokens, prompt_tokens - 1), self.output_tokens)

    @property
    def kv_cache_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class Agents:
    """Each sends its next request about `think_s` after its last reply."""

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
    latency_p50_s: float
    latency_p95_s: float
    calls_per_second: float
    output_tps: float
    # The share of the slots' time that calls hold them.
    utilization: float
    # The share of the nodes' time in which they have any call, and so their GPUs work.
    gpu_utilization: float
    # Whether any call had a free slot, and waited for KV cache.
    kv_cache_waits: bool


@dataclass(slots=True)
class _Call:
    request: SimulatedCall
    arrived_s: float
    waiting_since_s: float
    counted: bool
    attempt: int = 0
    queued_s: float = 0
    first_token_s: float = 0
    # The tokens that each of its steps reads, on average.
    context: int = 0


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
    # Of all its calls, and of those that are decoding.
    kv_cache_tokens: int = 0
    context: int = 0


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


def retry_seconds(profile: Profile, request: SimulatedCall) -> float:
    """A server whose retries were not measured is taken to redo the whole prompt."""
    whole: float = prompt_seconds(request._replace(cached_tokens=0).work, profile.rates)
    if profile.retry is None:
        return whole
    # The part that the first attempt never reached is left whatever the cache keeps. The rest of the cost is loss.
    unreached = 1 - ABANDONED_AT_SHARE
    lost = max(profile.retry.cost_ratio - unreached, 0) / ABANDONED_AT_SHARE
    left: float = unreached * prompt_seconds(request.work, profile.rates)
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
        self._rates = profile.rates
        self._paces = cache(self._paces_for)
        self._luck = random.Random(0)
        self._order = itertools.count()
        self._now_s = self._slot_s = self._busy_s = 0.0
        self._sent = self._ended = self._output_tokens = 0
        self._kv_cache_waits = False
        self._times_s: list[tuple[float, float, float]] = []
        # Rates are taken from the end of the warm-up to the last arrival, after which the fleet only drains.
        self._warm_up = int(WARM_UP_SHARE * len(requests))
        self._marks: list[tuple[float, ...]] = []

    def run(self) -> Prediction:
        all_slots = self._slots * len(self._nodes)
        while self._ended < len(self._requests):
            end_s = min(self._next_end_s)
            arriving = self._sent < len(self._requests) and self._arrivals_s and self._arrivals_s[0] < end_s
            now_s = heapq.heappop(self._arrivals_s) if arriving else end_s
            # While a call waits for KV cache, the free slots are of no use, and count as taken.
            self._slot_s += (all_slots if self._queue else sum(self._running)) * (now_s - self._now_s)
            self._busy_s += (len(self._nodes) - self._running.count(0)) * (now_s - self._now_s)
            self._now_s = now_s
            if arriving:
                self._arrive()
            else:
                self._end_phase(self._next_end_s.index(end_s))
            while self._queue and (index := self._node_for(self._queue[0].request)) is not None:
                self._start(self._queue.popleft(), index)
        steady = tuple(last - first for first, last in zip(*self._marks, strict=True))
        # A fleet that is swamped may end no call in that time.
        elapsed_s, slot_s, ended, busy_s, output_tokens = steady if all(steady[:3]) else self._totals()
        queued_s, first_token_s, latency_s = zip(*self._times_s, strict=True)
        return Prediction(
            queued_p95_s=p95(queued_s),
            first_token_p95_s=p95(first_token_s),
            latency_p50_s=statistics.median(latency_s),
            latency_p95_s=p95(latency_s),
            calls_per_second=ended / elapsed_s,
            output_tps=output_tokens / elapsed_s,
            utilization=slot_s / (elapsed_s * all_slots),
            gpu_utilization=busy_s / (elapsed_s * len(self._nodes)),
            kv_cache_waits=self._kv_cache_waits,
        )

    def _totals(self) -> tuple[float, ...]:
        return self._now_s, self._slot_s, self._ended, self._busy_s, self._output_tokens

    def _node_for(self, request: SimulatedCall) -> int | None:
        """The one with the fewest calls, among those with a free slot and memory. An empty one takes any call."""
        if (fewest := min(self._running)) >= self._slots:
            return None
        if not fewest or not self._profile.kv_cache_tokens:
            return self._running.index(fewest)
        held_max = self._profile.kv_cache_tokens - request.kv_cache_tokens
        roomy = [
            index
            for index, node in enumerate(self._nodes)
            if self._running[index] < self._slots and node.kv_cache_tokens <= held_max
        ]
        self._kv_cache_waits |= not roomy
        return min(roomy, key=self._running.__getitem__, default=None)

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
            alone_s = retry_seconds(self._profile, call.request)
        else:
            alone_s = prompt_seconds(call.request.work, self._rates) * (
                ABANDONED_AT_SHARE if call.request.retried else 1
            )
        self._hold(index, call, 1)
        self._enter(self._advance(index).prefill, call, alone_s)
        self._schedule(index)

    def _end_phase(self, index: int) -> None:
        node = self._advance(index)
        if node.prefill.next_end_s() <= node.decode.next_end_s():
            call = heapq.heappop(node.prefill.calls)[2]
            if call.request.retried and not call.attempt:
                call.attempt, call.waiting_since_s = 1, self._now_s
                self._hold(index, call, -1)
                self._queue.append(call)
            else:
                work = call.request.work
                call.first_token_s, call.context = (
                    self._now_s - call.arrived_s,
                    round(work.context / max(work.steps, 1)),
                )
                node.context += call.context
                self._enter(node.decode, call, work.steps)
        else:
            call = heapq.heappop(node.decode.calls)[2]
            node.context -= call.context
            self._hold(index, call, -1)
            self._finish(call)
        self._schedule(index)

    def _hold(self, index: int, call: _Call, sign: int) -> None:
        self._running[index] += sign
        self._nodes[index].kv_cache_tokens += sign * call.request.kv_cache_tokens

    def _finish(self, call: _Call) -> None:
        self._ended += 1
        self._output_tokens += call.request.output_tokens
        if call.counted:
            self._times_s.append((call.queued_s, call.first_token_s, self._now_s - call.arrived_s))
        if isinstance(self._source, Agents):
            pause_s = self._source.think_s * self._luck.uniform(1 - PAUSE_SPREAD, 1 + PAUSE_SPREAD)
            heapq.heappush(self._arrivals_s, self._now_s + pause_s)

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
        node.prefill.rate, moving, rates = self._paces(len(node.prefill.calls), len(node.decode.calls))
        # One step reads the context of every reply.
        node.decode.rate = moving / decode_seconds(Work(1, 0, 0, node.context), rates, 1)
        self._next_end_s[index] = self._now_s + min(node.prefill.next_end_s(), node.decode.next_end_s())

    def _paces_for(self, prefilling: int, decoding: int) -> tuple[float, float, Work]:
        """The share of their own pace that each prompt and the replies keep, and the rates among so many calls."""
        stall = self._profile.prefill_stall if prefilling else 0
        # The time that the replies lose goes to the prompts, so however many they are, they take only what they keep.
        rivals = min(decoding, prefilling * (1 - stall) / stall) if stall else decoding
        prompt_tps, _ = speeds_at(self._profile, prefilling + rivals)
        _, decode_tps = speeds_at(self._profile, prefilling + decoding)
        prompt_pace = prompt_tps * self._rates.prompt
        return prompt_pace * self._speed, (1 - stall) * self._speed, self._rates._replace(steps=1 / decode_tps)
