"""Why a node is slow."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter
from typing import NamedTuple

from fleetmeter_core.capacity.evidence import VERDICTS, WAITING_SHARE_MIN, Evidence, Finding, Overlap, Verdict
from fleetmeter_core.capacity.faults import faults
from fleetmeter_core.capacity.speeds import Cell, Comparison, Curve, compare, grows_at_like_work, knee, last_change
from fleetmeter_core.times import from_microseconds
from fleetmeter_core.work import Work

CALLS_MIN = 10
TOO_SMALL_RATIO = 0.5
REGRESSED_RATIO = 0.8
# Lower than that, since the fastest of many identical nodes is also the luckiest.
IDENTICAL_RATIO = 0.75
# A wait is long if it is this share of the call's own time, and more than a network or a tokenizer explains.
LONG_WAIT_SHARE = 0.25
LONG_WAIT_MIN_MS = 250
# A mean queue is high at that share too, and always from here on.
HIGH_QUEUE_MS = 2000
LONG_PROMPT_TOKENS = 256
# A node is compared with so many of the fastest, since comparing all pairs would take minutes in a large fleet.
LEADERS = 5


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
    failed_calls: int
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


class _Crowding(NamedTuple):
    slots: int
    reason: str


class _Field(NamedTuple):
    """The nodes that run one model, or those of them that have some hardware or ran at some concurrency."""

    model: str
    quantization: str | None
    hardware: str | None
    gpus: float | None
    level: int | None


class _Peer(NamedTuple):
    case: _Case
    speeds: Comparison


# Given nodes with the cells to go by, it gives each one's rates of work if it can.
FitRates = Callable[[Sequence[tuple[Evidence, Sequence[Cell]]]], Sequence[Work | None]]


def diagnose(
    fleet: Iterable[Evidence], fit_rates: FitRates, check_not_stopped: Callable[[], None], node: str | None = None
) -> list[Diagnosis]:
    """A diagnosis for each, or for those of one node, worst first."""
    everyone = [_Case(evidence) for evidence in fleet]
    leaders = _leaders(everyone)
    cases = [case for case in everyone if node in (None, case.evidence.node)]
    for case in cases:
        check_not_stopped()
        case.meet(dict.fromkeys(leader for field in case.fields(usual_level=True) for leader in leaders[field]))
    # Heavier calls slow a sound server too. Fitting reads calls one by one, so only those that look slow get it.
    suspects = [case for case in cases if case.looks_slow]
    for case, rates in zip(suspects, fit_rates([(case.evidence, case.cells_to_fit) for case in suspects]), strict=True):
        check_not_stopped()
        if rates:
            case.allow_for_work(rates)
    diagnoses = (case.diagnosis() for case in cases)
    return sorted(diagnoses, key=lambda each: (VERDICTS.index(each.verdict), each.node, each.model))


def _leaders(cases: Sequence[_Case]) -> dict[_Field, list[_Case]]:
    fields: defaultdict[_Field, list[tuple[float, _Case]]] = defaultdict(list)
    for case in cases:
        for field, log_tps in case.fields().items():
            fields[field].append((log_tps, case))
    return {
        field: [case for _, case in heapq.nlargest(LEADERS, members, key=itemgetter(0))]
        for field, members in fields.items()
    }


class _Case:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.load = evidence.load
        # A node that slows down also gathers more calls, which would look like a knee if both eras made one curve.
        change = last_change(evidence.cells)
        era = [cell for cell in evidence.cells[change:] if cell.period_us >= evidence.since_us]
        self.curve, self.past_curve = Curve(era), Curve(evidence.cells[:change])
        self.past: Comparison | None = None
        self.regressed_since: datetime | None = None
        if change and self.curve.calls >= CALLS_MIN:
            past = compare(self.curve, self.past_curve)
            if past.surely_below(REGRESSED_RATIO):
                self.past, self.regressed_since = past, from_microseconds(evidence.cells[change].period_us)
        # A burst of long prompts is a step in speed too, and the few calls after it say little about the server.
        self.cells_to_fit = (
            era if self.past else [cell for cell in evidence.cells if cell.period_us >= evidence.since_us]
        )
        self.knee = knee(self.curve) if self.curve.calls >= CALLS_MIN else None
        # Fastest first: those that it has met, and those that are so much faster that this node is at fault.
        self.peers: list[_Peer] = []
        self.far_ahead: list[_Peer] = []

    def fields(self, *, usual_level: bool = False) -> dict[_Field, float]:
        """Those that it is in, each with the speed that it surely has there."""
        evidence, curve = self.evidence, self.curve
        if curve.calls < CALLS_MIN:
            return {}
        points = heapq.nlargest(1, curve.points, key=lambda point: point.calls) if usual_level else curve.points
        speeds: dict[int | None, float] = {point.level: point.log_tps - curve.error(point.calls) for point in points}
        speeds[None] = curve.log_tps - curve.error(curve.calls)
        quantization, hardware = (name and name.casefold() for name in (evidence.quantization, evidence.hardware))
        machines = [(None, None), *([(hardware, None), (hardware, evidence.gpus)] if hardware else [])]
        return {
            _Field(evidence.model, quantization, *machine, level): log_tps
            for machine in machines
            for level, log_tps in speeds.items()
        }

    def meet(self, cases: Iterable[_Case]) -> None:
        self.peers = [_Peer(case, compare(self.curve, case.curve)) for case in cases if case is not self]
        self.peers.sort(key=lambda peer: math.log(peer.speeds.tps / peer.speeds.other_tps) + peer.speeds.error)
        self.far_ahead = [peer for peer in self.peers if peer.speeds.surely_below(self._ratio_to(peer))]

    @property
    def looks_slow(self) -> bool:
        return bool(self.past or self.knee or self.far_ahead)

    def allow_for_work(self, rates: Work) -> None:
        """Drop each sign of slowness that would be gone if the calls on both sides of it caused the same work."""

        def still_below(other: Curve, ratio: float) -> bool:
            return compare(self.curve.with_work(other.work, rates), other).surely_below(ratio)

        self.far_ahead = [peer for peer in self.far_ahead if still_below(peer.case.curve, self._ratio_to(peer))]
        if self.past and not still_below(self.past_curve, REGRESSED_RATIO):
            self.past = self.regressed_since = None
        if self.knee and grows_at_like_work(Curve(self.cells_to_fit), rates):
            self.knee = None

    def _ratio_to(self, peer: _Peer) -> float:
        return IDENTICAL_RATIO if self.evidence.has_hardware_of(peer.case.evidence) else TOO_SMALL_RATIO

    def diagnosis(self) -> Diagnosis:
        evidence, load = self.evidence, self.load
        twin = next((peer for peer in self.far_ahead if evidence.has_hardware_of(peer.case.evidence)), None)
        peer = twin or next(iter(self.far_ahead or self.peers), None)
        crowding = self._waiting_in_server() or self._past_knee()
        findings = [*faults(evidence, is_slow=bool(twin or self.past)), *self._findings(twin, crowding)]
        first, *others = findings or [self._no_finding()]
        return Diagnosis(
            node=evidence.node,
            model=evidence.model,
            verdict=first.verdict,
            also=[finding.verdict for finding in others],
            reason=" ".join(finding.reason for finding in (first, *others)),
            advice=first.advice,
            calls=load.calls,
            failed_calls=load.failed_calls,
            decode_tps=_speed(self.curve.log_tps) if self.curve.calls else None,
            queued_ms=_mean(load.queued_ms, load.queued_calls),
            server_wait_ms=_mean(load.server_wait_ms, load.server_wait_calls),
            concurrency=_mean(load.concurrency, load.concurrency_calls),
            prefill_share=_mean(load.prompt_ms, load.prompt_ms + load.decode_ms, places=3),
            peer_node=peer.case.evidence.node if peer else None,
            peer_decode_tps=round(peer.speeds.other_tps, 2) if peer else None,
            recommended_slots=crowding.slots if crowding else None,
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

    def _findings(self, twin: _Peer | None, crowding: _Crowding | None) -> Iterator[Finding]:
        load = self.load
        # If identical hardware is fast, the model fits it. If the node itself was fast, when it fell says the most.
        if twin and not self.past:
            yield self._slower_than(twin)
        elif self.far_ahead and not twin:
            advice = "Choose a smaller model or quantization for this node."
            yield Finding("too_small", f"{_behind(self.far_ahead[0])} at like concurrency.", advice)
        if crowding:
            yield Finding("oversubscribed", crowding.reason, f"Set slots = {crowding.slots} for this upstream.")
        if self._queue_is_high() and not self.far_ahead and not self.past:
            yield Finding(
                "busy",
                f"Calls queue for {load.queued_ms / load.queued_calls / 1000:.2f} s on average.",
                "Raise its slots if memory allows, or add a machine.",
            )
        mostly_long_prompts = load.split_calls >= CALLS_MIN and load.prefill_heavy_calls > load.split_calls / 2
        if mostly_long_prompts and load.prompt_ms > load.decode_ms:
            yield Finding(
                "prefill_bound",
                f"Prompts take {load.prompt_ms / (load.prompt_ms + load.decode_ms):.0%} of its calls' time.",
                "Shorten the prompts, or keep their beginnings the same so that the server's cache serves them.",
            )
        if self.past:
            yield Finding(
                "regressed",
                f"It decodes {self.past.tps:.1f} tok/s, down from {self.past.other_tps:.1f} at like concurrency, "
                f"since {self.regressed_since:%Y-%m-%d %H:%M} UTC.",
                "Find what changed then: the server's version or options, the driver or cooling.",
            )
            if twin:
                yield self._slower_than(twin)

    def _slower_than(self, twin: _Peer) -> Finding:
        return Finding(
            "slower_than_identical",
            f"{_behind(twin)} on the same {self.evidence.hardware}, at like concurrency.",
            "Check this node: its server's version and options, its driver, its cards, and what else runs on it.",
        )

    def _no_finding(self) -> Finding:
        if (timed := self.load.timed_calls) < CALLS_MIN:
            reason = f"A verdict needs {CALLS_MIN} calls with a measured speed, and it has {timed}."
            return Finding("not_enough_data", reason, "Send it more calls, streamed ones if it reports no timings.")
        return Finding("healthy", "Its speed and its queue show no fault.", None)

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
        if (point := self.knee) is None:
            return None
        last = self.curve.points[-1]
        return _Crowding(
            point.level,
            f"From {point.level} to {last.level} calls at once, each falls from {math.exp(point.log_tps):.1f} to "
            f"{math.exp(last.log_tps):.1f} tok/s, and the total goes from {math.exp(point.log_total_tps):.0f} to "
            f"{math.exp(last.log_total_tps):.0f}.",
        )


def _behind(peer: _Peer) -> str:
    return f"It decodes {peer.speeds.tps:.1f} tok/s where {peer.case.evidence.node} does {peer.speeds.other_tps:.1f}"


def _speed(logarithm: float) -> float:
    return round(math.exp(logarithm), 2)


def _mean(total: float, count: float, places: int = 2) -> float | None:
    return round(total / count, places) if count else None
