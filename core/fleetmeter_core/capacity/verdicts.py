"""Why a node is slow."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from fleetmeter_core.capacity.speeds import Cell, Comparison, Curve, compare, knee, last_change
from fleetmeter_core.times import from_microseconds

Verdict = Literal["too_small", "oversubscribed", "busy", "prefill_bound", "regressed", "healthy", "not_enough_data"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

CALLS_MIN = 10
TOO_SMALL_RATIO = 0.5
REGRESSED_RATIO = 0.8
# A wait is long if it is this share of the call's own time, and more than a network or a tokenizer explains.
LONG_WAIT_SHARE = 0.25
LONG_WAIT_MIN_MS = 250
# A mean queue is high at that share too, and always from here on.
HIGH_QUEUE_MS = 2000
# So that a few calls with very long waits make no verdict.
WAITING_SHARE_MIN = 0.1
WAITING_CALLS_MIN = 2
LONG_PROMPT_TOKENS = 256


class Load(NamedTuple):
    """Sums over the calls in the range. Each figure has the count of the calls that measured it."""

    calls: int = 0
    timed_calls: int = 0
    queued_calls: int = 0
    queued_ms: float = 0
    long_queued_calls: int = 0
    server_wait_calls: int = 0
    server_wait_ms: float = 0
    long_server_wait_calls: int = 0
    concurrency_calls: int = 0
    concurrency: float = 0
    # The calls whose time is known for both the prompt and the reply.
    split_calls: int = 0
    prompt_ms: float = 0
    decode_ms: float = 0
    prefill_heavy_calls: int = 0

    @property
    def waits_in_server(self) -> bool:
        return self.long_server_wait_calls >= max(WAITING_CALLS_MIN, WAITING_SHARE_MIN * self.server_wait_calls)


class Overlap(NamedTuple):
    """The most calls that a server had been sent at once, and the most that it worked on at once."""

    sent: int
    running: int


@dataclass(frozen=True)
class Evidence:
    """What is known of one model on one node."""

    node: str
    model: str
    hardware: str | None
    quantization: str | None
    load: Load
    # In order of time. Those before `since_us` serve only as the node's past.
    cells: Sequence[Cell]
    since_us: int
    # Needed only if calls wait in the server.
    overlap: Overlap | None = None


@dataclass(frozen=True)
class CurvePoint:
    concurrency: float
    calls: int
    decode_tps: float
    total_tps: float


@dataclass(frozen=True)
class Diagnosis:
    node: str
    model: str
    verdict: Verdict
    also: list[Verdict]
    reason: str
    advice: str | None
    calls: int
    decode_tps: float | None
    queued_ms: float | None
    server_wait_ms: float | None
    concurrency: float | None
    prefill_share: float | None
    peer_node: str | None
    peer_decode_tps: float | None
    recommended_slots: int | None
    past_decode_tps: float | None
    regressed_since: datetime | None
    hardware: str | None
    quantization: str | None
    curve: list[CurvePoint]


class _Finding(NamedTuple):
    verdict: Verdict
    reason: str
    advice: str | None


class _Crowding(NamedTuple):
    slots: int
    reason: str


def diagnose(fleet: Sequence[Evidence]) -> list[Diagnosis]:
    """A diagnosis for each, worst first."""
    peers: defaultdict[tuple[str, str | None], list[_Case]] = defaultdict(list)
    for evidence in fleet:
        peers[evidence.model, evidence.quantization and evidence.quantization.casefold()].append(_Case(evidence))
    diagnoses = [case.diagnosis(cases) for cases in peers.values() for case in cases]
    return sorted(diagnoses, key=lambda each: (VERDICTS.index(each.verdict), each.node, each.model))


class _Case:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.load = evidence.load
        # A node that slows down also gathers more calls, which would look like a knee if both eras made one curve.
        change = last_change(evidence.cells)
        era = evidence.cells[change:]
        self.curve = Curve(cell for cell in era if cell.period_us >= evidence.since_us)
        self.past: Comparison | None = None
        self.regressed_since: datetime | None = None
        if change and self.curve.calls >= CALLS_MIN:
            past = compare(self.curve, Curve(evidence.cells[:change]))
            if past.surely_below(REGRESSED_RATIO):
                self.past, self.regressed_since = past, from_microseconds(era[0].period_us)
        self.crowding = self._waiting_in_server() or self._past_knee()

    def diagnosis(self, cases: Sequence["_Case"]) -> Diagnosis:
        evidence, load = self.evidence, self.load
        peer_node, peer = self._fastest_peer(cases)
        first, *others = list(self._findings(peer_node, peer)) or [self._no_finding()]
        return Diagnosis(
            node=evidence.node,
            model=evidence.model,
            verdict=first.verdict,
            also=[finding.verdict for finding in others],
            reason=" ".join(finding.reason for finding in (first, *others)),
            advice=first.advice,
            calls=load.calls,
            decode_tps=_speed(self.curve.log_tps) if self.curve.calls else None,
            queued_ms=_mean(load.queued_ms, load.queued_calls),
            server_wait_ms=_mean(load.server_wait_ms, load.server_wait_calls),
            concurrency=_mean(load.concurrency, load.concurrency_calls),
            prefill_share=_mean(load.prompt_ms, load.prompt_ms + load.decode_ms, places=3),
            peer_node=peer_node,
            peer_decode_tps=round(peer.other_tps, 2) if peer else None,
            recommended_slots=self.crowding.slots if self.crowding else None,
            past_decode_tps=round(self.past.other_tps, 2) if self.past else None,
            regressed_since=self.regressed_since,
            hardware=evidence.hardware,
            quantization=evidence.quantization,
            curve=[
                CurvePoint(
                    _speed(point.log_concurrency), point.calls, _speed(point.log_tps), _speed(point.log_total_tps)
                )
                for point in self.curve.points
            ],
        )

    def _fastest_peer(self, cases: Sequence["_Case"]) -> tuple[str, Comparison] | tuple[None, None]:
        peers = [case for case in cases if case is not self and case.curve.calls >= CALLS_MIN]
        if not peers or self.curve.calls < CALLS_MIN:
            return None, None
        compared = ((peer.evidence.node, compare(self.curve, peer.curve)) for peer in peers)
        return min(compared, key=lambda each: math.log(each[1].tps / each[1].other_tps) + each[1].error)

    def _findings(self, peer_node: str | None, peer: Comparison | None) -> Iterator[_Finding]:
        load = self.load
        too_small = peer is not None and peer.surely_below(TOO_SMALL_RATIO)
        if peer and too_small:
            yield _Finding(
                "too_small",
                f"It decodes {peer.tps:.1f} tok/s where {peer_node} does {peer.other_tps:.1f} at like concurrency.",
                "Choose a smaller model or quantization for this node.",
            )
        if crowding := self.crowding:
            yield _Finding("oversubscribed", crowding.reason, f"Set slots = {crowding.slots} for this upstream.")
        if self._queue_is_high() and not too_small and not self.past:
            yield _Finding(
                "busy",
                f"Calls queue for {load.queued_ms / load.queued_calls / 1000:.2f} s on average.",
                "Raise its slots if memory allows, or add a machine.",
            )
        mostly_long_prompts = load.split_calls >= CALLS_MIN and load.prefill_heavy_calls > load.split_calls / 2
        if mostly_long_prompts and load.prompt_ms > load.decode_ms:
            yield _Finding(
                "prefill_bound",
                f"Prompts take {load.prompt_ms / (load.prompt_ms + load.decode_ms):.0%} of its calls' time.",
                "Shorten the prompts, or keep their beginnings the same so that the server's cache serves them.",
            )
        if self.past:
            yield _Finding(
                "regressed",
                f"It decodes {self.past.tps:.1f} tok/s, down from {self.past.other_tps:.1f} at like concurrency, "
                f"since {self.regressed_since:%Y-%m-%d %H:%M} UTC.",
                "Find what changed then: the server's version or options, the driver, cooling or the prompts' length.",
            )

    def _no_finding(self) -> _Finding:
        if (timed := self.load.timed_calls) < CALLS_MIN:
            reason = f"A verdict needs {CALLS_MIN} calls with a measured speed, and it has {timed}."
            return _Finding("not_enough_data", reason, "Send it more calls, streamed ones if it reports no timings.")
        return _Finding("healthy", "Its speed and its queue show no fault.", None)

    def _queue_is_high(self) -> bool:
        load = self.load
        if load.queued_calls < CALLS_MIN or load.long_queued_calls < WAITING_SHARE_MIN * load.queued_calls:
            return False
        call_ms = (load.prompt_ms + load.decode_ms) / load.split_calls if load.split_calls else math.inf
        high_ms = min(max(LONG_WAIT_SHARE * call_ms, LONG_WAIT_MIN_MS), HIGH_QUEUE_MS)
        return load.queued_ms / load.queued_calls >= high_ms

    def _waiting_in_server(self) -> _Crowding | None:
        load = self.load
        if not load.waits_in_server:
            return None
        overlap = self.evidence.overlap
        sent = load.concurrency / max(load.concurrency_calls, 1)
        if overlap is None or overlap.sent <= sent / 2:
            # The times miss most of the calls that ran, as in a sample of a log. The share that is work must do.
            work_ms = (load.prompt_ms + load.decode_ms) / max(load.split_calls, 1)
            running = sent * work_ms / (work_ms + load.server_wait_ms / load.server_wait_calls)
            overlap = Overlap(round(sent), max(round(running), 1))
        # If the server ran all that it was sent, they waited for a model to load or for a neighbour's prompt.
        if overlap.sent <= overlap.running:
            return None
        return _Crowding(
            overlap.running,
            f"{load.long_server_wait_calls / load.server_wait_calls:.0%} of its calls wait inside the server, "
            f"which was sent {overlap.sent} at once and runs {overlap.running}.",
        )

    def _past_knee(self) -> _Crowding | None:
        point = knee(self.curve) if self.curve.calls >= CALLS_MIN else None
        if point is None:
            return None
        last = self.curve.points[-1]
        return _Crowding(
            point.level,
            f"From {point.level} to {last.level} calls at once, each falls from {math.exp(point.log_tps):.1f} to "
            f"{math.exp(last.log_tps):.1f} tok/s, and the total goes from {math.exp(point.log_total_tps):.0f} to "
            f"{math.exp(last.log_total_tps):.0f}.",
        )


def _speed(logarithm: float) -> float:
    return round(math.exp(logarithm), 2)


def _mean(total: float, count: float, places: int = 2) -> float | None:
    return round(total / count, places) if count else None
