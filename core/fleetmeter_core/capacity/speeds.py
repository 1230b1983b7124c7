"""Decode speed against concurrency, and how to compare two such curves.

Speeds are kept as logarithms: noise in a speed is a factor, and one absurd call then moves a mean very little.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetmeter_core.work import Work, decode_seconds, prompt_seconds

UNKNOWN_LEVEL = 0
LEVEL_CALLS_MIN = 3
# Calls that ran together share their luck, so no number of them makes a mean more certain than this.
ERROR_MIN = 0.02
# Throughput this near its best is as good as the best.
KNEE_SHORTFALL = 0.05
# Throughput has stopped growing if doubling the calls adds less than 2^0.25, or 19%.
GROWTH_EXPONENT_MAX = 0.25
PAST_KNEE_SHARE_MIN = 0.15
# Under steady traffic the total is the same at any concurrency, which swings by up to this factor on its own.
KNEE_SPAN_MIN = 1.5
# A step in speed is a change if it is this large and this many standard errors. Many splits are tried, hence so many.
CHANGE_MIN = math.log(1.15)
CHANGE_ERRORS_MIN = 5
ERA_CALLS_MIN = 10


class Cell(NamedTuple):
    """Sums over the calls of one period that measured their decode speed at about one concurrency."""

    period_us: int
    level: int
    calls: int
    log_tps: float
    log_tps_squared: float
    log_concurrency: float
    # Their `Work`.
    steps: float
    prompt: float
    attention: float
    context: float


@dataclass(frozen=True)
class Point:
    level: int
    calls: int
    log_tps: float
    log_concurrency: float
    work: Work

    @property
    def log_total_tps(self) -> float:
        return self.log_tps + self.log_concurrency


class Comparison(NamedTuple):
    """Two speeds at like concurrency, and the standard error of the logarithm of their ratio."""

    tps: float
    other_tps: float
    error: float

    def surely_below(self, ratio: float) -> bool:
        return math.log(self.tps / self.other_tps) + self.error < math.log(ratio)


class Curve:
    def __init__(self, cells: Iterable[Cell]) -> None:
        by_level: defaultdict[int, list[Cell]] = defaultdict(list)
        for cell in cells:
            by_level[cell.level].append(cell)
        points, scatter = [], 0.0
        for level, members in sorted(by_level.items()):
            _, _, calls, log_tps, squared, log_concurrency, *work = map(sum, zip(*members, strict=True))
            points.append(Point(level, calls, log_tps / calls, log_concurrency / calls, Work(*work)))
            scatter += squared - log_tps**2 / calls
        self.calls = sum(point.calls for point in points)
        self.work = Work(*(sum(point.work[kind] for point in points) for kind in range(len(Work._fields))))
        self.log_tps = sum(point.log_tps * point.calls for point in points) / max(self.calls, 1)
        # Of one call's speed about the mean of its level.
        self.variance = max(scatter, 0) / max(self.calls - len(points), 1)
        self.points = [point for point in points if point.level != UNKNOWN_LEVEL and point.calls >= LEVEL_CALLS_MIN]

    def error(self, calls: int) -> float:
        return math.sqrt(self.variance / calls + ERROR_MIN**2)

    def with_work(self, work: Work, rates: Work) -> Curve:
        """The speeds that this server would have had if its calls had caused that mix of work."""

        def gain(own: Work, concurrency: float) -> float:
            if not (own.steps and work.steps):
                return 0
            had_s, would_s = (token_seconds(mix, rates, concurrency) for mix in (own, work))
            return math.log(had_s / would_s) if had_s and would_s else 0

        curve = copy.copy(self)
        curve.log_tps += gain(self.work, 1)
        curve.points = [
            replace(point, log_tps=point.log_tps + gain(point.work, math.exp(point.log_concurrency)))
            for point in self.points
        ]
        return curve


def token_seconds(work: Work, rates: Work, concurrency: float) -> float:
    """The time between a reply's tokens, among so many calls that cause this mix of work.

    It is one step for them all, and the prompts that the other calls bring meanwhile.
    """
    seconds = concurrency * decode_seconds(work, rates, concurrency) + (concurrency - 1) * prompt_seconds(work, rates)
    return float(seconds / work.steps)


def compare(curve: Curve, other: Curve) -> Comparison:
    """Both speeds at the concurrency that `curve` ran at. Where `other` ran at another, the doubt goes to `curve`."""
    if not curve.points or not other.points:
        error = math.hypot(curve.error(curve.calls), other.error(other.calls))
        return Comparison(math.exp(curve.log_tps), math.exp(other.log_tps), error)
    levels = {point.level: point for point in other.points}
    pairs = [(point, levels[point.level]) for point in curve.points if point.level in levels]
    pairs = pairs or [(point, _nearest(other.points, point)) for point in curve.points]
    weight = log_tps = other_log_tps = 0.0
    for point, near in pairs:
        pair_weight = point.calls * near.calls / (point.calls + near.calls)
        weight += pair_weight
        log_tps += pair_weight * point.log_tps
        # At worst, more calls share the same total.
        other_log_tps += pair_weight * (near.log_tps - max(point.log_concurrency - near.log_concurrency, 0))
    error = math.sqrt(max(curve.variance, other.variance) / weight + ERROR_MIN**2)
    return Comparison(math.exp(log_tps / weight), math.exp(other_log_tps / weight), error)


def _nearest(points: Sequence[Point], to: Point) -> Point:
    return min(points, key=lambda point: abs(point.log_concurrency - to.log_concurrency))


def knee(curve: Curve) -> Point | None:
    """The concurrency past which total throughput no longer grows, if many calls ran past it."""
    if len(curve.points) < 2:
        return None
    best = max(point.log_total_tps - curve.error(point.calls) for point in curve.points)
    candidates = (point for point in curve.points if point.log_total_tps >= best - KNEE_SHORTFALL)
    for candidate in candidates:
        past = [point for point in curve.points if point.level > candidate.level]
        if sum(point.calls for point in past) < PAST_KNEE_SHARE_MIN * curve.calls:
            return None
        exponent, error = _growth(curve, [candidate, *past])
        if exponent + error < GROWTH_EXPONENT_MAX:
            return candidate
    return None


def grows_at_like_work(curve: Curve, rates: Work) -> bool:
    """Whether a knee is only the work of heavier calls: the rates promise growth, and the speeds bear that out."""
    # Prompts take the same time at any number of slots, so they are no reason to have fewer.
    replies = curve.work._replace(prompt=0, attention=0)
    if not replies.steps:
        return False
    # The exponent of growth is the share of a step that does not depend on how many calls are in it.
    promised = rates.steps > GROWTH_EXPONENT_MAX * token_seconds(replies, rates, curve.points[-1].level)
    points = knee(curve), knee(curve.with_work(replies, rates))
    return promised and not all(point and curve.points[-1].level >= KNEE_SPAN_MIN * point.level for point in points)


def _growth(curve: Curve, points: Sequence[Point]) -> tuple[float, float]:
    """The exponent in total = concurrency^exponent by weighted least squares, and its standard error."""
    weighted = [(curve.error(point.calls) ** -2, point) for point in points]
    middle = sum(weight * point.log_concurrency for weight, point in weighted) / sum(weight for weight, _ in weighted)
    spread = sum(weight * (point.log_concurrency - middle) ** 2 for weight, point in weighted)
    moment = sum(weight * (point.log_concurrency - middle) * point.log_total_tps for weight, point in weighted)
    return moment / spread, spread**-0.5


def last_change(cells: Sequence[Cell]) -> int:
    """The index of the first cell since speed last stepped up or down, or 0. Cells are in order of time."""
    start = 0
    while cells and cells[start].period_us < cells[-1].period_us and (split := _strongest_step(cells[start:])):
        start += split
    return start


def _strongest_step(cells: Sequence[Cell]) -> int:
    # By level, the calls and their summed speeds: first before the split, then in all.
    sums: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
    for cell in cells:
        of_level = sums[cell.level]
        of_level[2] += cell.calls
        of_level[3] += cell.log_tps
    whole = Curve(cells)
    best_index, best_score = 0, CHANGE_ERRORS_MIN**2 * whole.variance
    calls_before = 0
    for index, cell in enumerate(cells):
        if (
            ERA_CALLS_MIN <= calls_before <= whole.calls - ERA_CALLS_MIN
            and cell.period_us != cells[index - 1].period_us
        ):
            step, weight = _step(sums.values())
            if abs(step) >= CHANGE_MIN and step**2 * weight > best_score:
                best_index, best_score = index, step**2 * weight
        of_level = sums[cell.level]
        of_level[0] += cell.calls
        of_level[1] += cell.log_tps
        calls_before += cell.calls
    return best_index


def _step(sums: Iterable[list[float]]) -> tuple[float, float]:
    """Speed after a split less speed before it, level by level, and the calls that this is worth."""
    step = weight = 0.0
    for calls_before, before, calls, total in sums:
        step += total * calls_before / calls - before
        weight += calls_before * (calls - calls_before) / calls
    return (step / weight if weight else 0), weight
