"""The demo's fleet since the start of last month, played on a simulated clock, as the events that it would send."""

import heapq
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from statistics import NormalDist

from fleetmeter_core import aimd
from fleetmeter_core.events.fields import Event, encode_lines
from fleetmeter_core.events.samples import GpuSample
from fleetmeter_core.events.traffic import Call, Outcome, Throttle, Timing
from fleetmeter_core.records import CONTROL_KEY, Record
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_producers.simulated.fleet import (
    CLOUD,
    CLOUD_LARGE,
    GATEWAY,
    SERVERS,
    WORKLOADS,
    DemoServer,
    DemoWorkload,
    decisions,
)

_DAY_S, _HOUR_S = 86_400, 3600
# Before the last week, a run stands for so many, with calls so many times as long. The demo then starts sooner.
_DETAILED_S = 7 * _DAY_S
_COARSENESS = 8
_IDLE_POWER_SHARE = 0.15
_THINKING_S = 4
# So many calls are given up by their client late in the prefill, and tried again.
_GIVEN_UP_SHARE = 0.04
_CLOUD_FAULT_SHARE = 0.004
_RULE = AimdSettings()

# A process yields the time at which it wants to go on, in seconds since 1970.
Process = Generator[float]


@dataclass
class _Request:
    work: DemoWorkload
    user: str
    fingerprint: str
    input_tokens: int
    cached_tokens: int
    attempt: int = 0
    retry_of: str | None = None


def start_of_history(now: datetime) -> datetime:
    last_month = now.replace(day=1) - timedelta(days=1)
    return datetime(last_month.year, last_month.month, 1, tzinfo=UTC)


def late_call(now: datetime) -> Record:
    """A call of last month that reaches the books after its closing."""
    call = Call(
        id="sent-late",
        node=GATEWAY,
        provider=CLOUD,
        model=CLOUD_LARGE,
        tenant="initech",
        job="batch-summaries",
        ended_at=start_of_history(now) + timedelta(days=26),
        input_tokens=2_400_000,
        output_tokens=310_000,
    )
    return Record("late", encode_lines([call]))


def history(now: datetime) -> list[Record]:
    """One record for each server, after the admin's decisions and before a few lines that no ledger could take."""
    past = _Past(now)
    past.play()
    return [
        Record(CONTROL_KEY, encode_lines(decisions(start_of_history(now)))),
        *(Record(name, encode_lines(events)) for name, events in past.events.items()),
        Record("mistakes", _mistakes(now)),
    ]


class _Past:
    def __init__(self, now: datetime) -> None:
        self.events: dict[str, list[Event]] = {server.name: [] for server in SERVERS}
        self._random = random.Random(7)
        self._end = now.timestamp()
        self._start = self._now = start_of_history(now).timestamp()
        # When each server's latest calls end, as a heap.
        self._ends: dict[str, list[float]] = {server.name: [] for server in SERVERS}
        self._caps = {server.name: aimd.Cap(_RULE.start) for server in SERVERS}
        # By server and hour.
        self._busy_s: defaultdict[tuple[str, int], float] = defaultdict(float)

    def play(self) -> None:
        order = itertools.count()
        due = [(start, next(order), agent) for work in WORKLOADS for start, agent in self._agents(work)]
        heapq.heapify(due)
        while due and due[0][0] < self._end:
            self._now, _, agent = heapq.heappop(due)
            if (wakes_at := next(agent, None)) is not None:
                heapq.heappush(due, (wakes_at, next(order), agent))
        for server in SERVERS:
            if server.is_local:
                hours = range(int(self._start // _HOUR_S), int(self._end // _HOUR_S))
                self.events[server.name] += [self._sample(server, hour) for hour in hours]

    def _sample(self, server: DemoServer, hour: int) -> GpuSample:
        utilization = min(self._busy_s[server.name, hour] / _HOUR_S, 1)
        watts = server.watts_max * (_IDLE_POWER_SHARE + (0.9 - _IDLE_POWER_SHARE) * utilization)
        return GpuSample(
            node=server.node,
            gpu=f"GPU-{server.name}-0",
            started_at=_time(hour * _HOUR_S),
            ended_at=_time((hour + 1) * _HOUR_S),
            hardware=server.hardware,
            utilization=utilization,
            memory_used_bytes=server.memory_gb * 880_000_000,
            memory_total_bytes=server.memory_gb * 10**9,
            power_watts=watts,
            energy_joules=watts * _HOUR_S,
            temperature_celsius=34 + 38 * utilization,
        )

    def _agents(self, work: DemoWorkload) -> Iterator[tuple[float, Process]]:
        turns = [server for server in SERVERS if server.model == work.model for _ in range(server.share)]
        servers = itertools.cycle(self._random.sample(turns, len(turns)))
        hours = NormalDist(work.peak_hour, work.spread_hours)
        first_midnight = int(self._start // _DAY_S - 1) * _DAY_S
        for midnight in range(first_midnight, int(self._end) + _DAY_S, _DAY_S):
            share = work.weekend_share if _time(midnight).weekday() >= 5 else 1
            scale = _COARSENESS if midnight + 2 * _DAY_S < self._end - _DETAILED_S else 1
            scaled = replace(work, prompt_tokens=work.prompt_tokens * scale, reply_tokens=work.reply_tokens * scale)
            runs = int(work.runs_per_day / scale * share * self._random.uniform(0.85, 1.15) + self._random.random())
            for run in range(runs):
                # One run in each equally likely stretch of the day, so that the rhythm shows through the noise.
                start = midnight + hours.inv_cdf((run + self._random.uniform(0.01, 0.99)) / runs) * 3600
                # A run keeps to one server, where its prompts are cached.
                server, user = next(servers), self._random.choice(work.users)
                if start >= self._start:
                    for _ in range(work.agents):
                        yield start + self._random.uniform(0, 20), self._agent(scaled, server, user)

    def _agent(self, work: DemoWorkload, server: DemoServer, user: str) -> Process:
        known_tokens, prompt_tokens = 0, self._about(work.prompt_tokens)
        for _ in range(self._about(work.steps)):
            request = _Request(work, user, self._new_id(), prompt_tokens, known_tokens)
            yield from (self._ask_local if server.is_local else self._ask_cloud)(server, request)
            yield self._now + self._random.expovariate(1 / _THINKING_S)
            known_tokens = prompt_tokens
            prompt_tokens += self._about(work.reply_tokens)

    def _ask_local(self, server: DemoServer, request: _Request) -> Process:
        while self._random.random() < _GIVEN_UP_SHARE:
            yield self._serve(server, request, "cancelled") + 1
            misses = self._now > self._end - server.retries_miss_cache_for.total_seconds()
            request.cached_tokens = 0 if misses else max(request.cached_tokens, int(request.input_tokens * 0.97))
        yield self._serve(server, request, "ok")

    def _ask_cloud(self, server: DemoServer, request: _Request) -> Process:
        name, asked_at = server.name, self._now
        while True:
            while self._running(server) >= self._caps[name].calls_max:
                yield self._ends[name][0]
            if self._running(server) >= (server.profile.cloud_calls_max or 0):
                yield self._push_back(server, request, 429)
            elif self._random.random() < _CLOUD_FAULT_SHARE:
                yield self._push_back(server, request, 503)
            else:
                break
            asked_at = self._now
        yield self._serve(server, request, "ok", waited_s=self._now - asked_at)
        for _, cap in aimd.after_clean_calls(self._caps[name], _RULE, [int(self._now * 1e6)]):
            self._caps[name] = cap

    def _running(self, server: DemoServer) -> int:
        ends = self._ends[server.name]
        while ends and ends[0] <= self._now:
            heapq.heappop(ends)
        return len(ends)

    def _serve(self, server: DemoServer, request: _Request, outcome: Outcome, waited_s: float = 0) -> float:
        """Run a call in the first slot that is free, and say when it ends."""
        profile, ends = server.profile, self._ends[server.name]
        full = self._running(server) >= profile.slots and server.is_local
        sent = (heapq.heappop(ends) if full else self._now) + self._random.uniform(0.001, 0.005)
        concurrency = 1 + sum(end > sent for end in ends)
        slowness = (1 + profile.slowdown * (concurrency - 1)) * self._random.lognormvariate(0, 0.05)
        prompt_tps, decode_tps = profile.prompt_tps / slowness, profile.decode_tps / slowness
        output_tokens = self._about(request.work.reply_tokens) if outcome == "ok" else 0
        prompt_s, decode_s = (request.input_tokens - request.cached_tokens) / prompt_tps, output_tokens / decode_tps
        latency_s = 0.02 if server.is_local else 0.45
        ended = sent + latency_s + prompt_s + decode_s
        heapq.heappush(ends, ended)
        self._busy_s[server.name, int(sent // _HOUR_S)] += (ended - sent) / concurrency

        call = self._call(server, request, sent, ended, outcome, status=200)
        call.input_tokens, call.cached_tokens = request.input_tokens, request.cached_tokens
        call.output_tokens = output_tokens
        timing = Timing(id=call.id, queued_ms=(waited_s + sent - self._now) * 1000, concurrency=concurrency)
        if outcome == "ok":
            timing.source = "server" if server.is_local else "stream"
            timing.first_token_ms, timing.prompt_ms = (latency_s + prompt_s) * 1000, prompt_s * 1000
            timing.decode_ms, timing.prompt_tps, timing.decode_tps = decode_s * 1000, prompt_tps, decode_tps
        self._record(server, ended, call, timing)
        return ended

    def _push_back(self, server: DemoServer, request: _Request, status: int) -> float:
        """Refuse a call, and say when its client tries again."""
        sent, ended = self._now, self._now + 0.2
        call = self._call(server, request, sent, ended, "error", status=status)
        throttle = Throttle(
            id=call.id,
            node=call.node,
            provider=call.provider,
            credential=call.credential,
            status=status,
            sent_at=call.sent_at,
            ended_at=call.ended_at,
        )
        self._record(server, ended, call, throttle)
        self._caps[server.name] = aimd.after_pushback(
            self._caps[server.name], _RULE, status=status, sent_us=int(sent * 1e6), ended_us=int(ended * 1e6)
        )
        return ended + (server.profile.retry_after_s or 1)

    def _call(
        self, server: DemoServer, request: _Request, sent: float, ended: float, outcome: Outcome, *, status: int
    ) -> Call:
        """The request's next attempt."""
        call = Call(
            id=self._new_id(),
            node=server.node,
            provider=server.provider,
            model=server.model,
            tenant=request.work.tenant,
            job=request.work.job,
            user=request.user,
            tags={"project": request.work.project},
            outcome=outcome,
            status=status,
            streamed=True,
            sent_at=_time(sent),
            ended_at=_time(ended),
            locality=server.locality,
            credential=server.credential,
            operation="chat",
            fingerprint=request.fingerprint,
            attempt=request.attempt,
            retry_of=request.retry_of,
            hardware=server.hardware,
            quantization=server.quantization,
            slots=server.profile.slots if server.is_local else None,
        )
        request.attempt, request.retry_of = request.attempt + 1, call.id
        return call

    def _record(self, server: DemoServer, ended: float, *events: Event) -> None:
        if ended < self._end:
            self.events[server.name] += events

    def _about(self, typical: int) -> int:
        return math.ceil(typical * self._random.lognormvariate(-0.06, 0.35))

    def _new_id(self) -> str:
        return f"{self._random.getrandbits(64):016x}"


def _mistakes(now: datetime) -> bytes:
    """What a hand-written sender gets wrong."""

    def call(id: str, **fields: object) -> dict[str, object]:
        known = {"node": "laptop", "provider": "local", "model": "smol", "tenant": "acme", "ended_at": now}
        return {"type": "call", "id": id, **known, **fields}

    mistakes = [
        call("no-tenant", tenant=None),
        call("clock-never-set", ended_at=_time(86)),
        call("cache-counted-apart", input_tokens=120, cached_tokens=4096),
    ]
    return encode_lines(mistakes) + b'{"type":"call","id":"cut-short","node":"lap\n'


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
