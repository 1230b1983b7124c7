"""What the control events say that bears on the split of a stretch of time."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

from fleetmeter_core.events.finance import ClosedMonth, NodeCost, ServerGpus
from fleetmeter_core.history import periods, timelines
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.gpu.split import QUARTER_US
from fleetmeter_warehouse.ledger import Snapshot

END_OF_TIME_US = 2**62


class Claim(NamedTuple):
    """The time in which a `ServerGpus` record holds."""

    node: str
    model: str | None
    upstream: str | None
    head: str | None
    gpus: float
    from_us: int
    to_us: int


class Cut(NamedTuple):
    """Where a slot ends although no quarter hour does. Without a node, it is so on all of them."""

    at_us: int
    node: str | None = None


class Layout(NamedTuple):
    """It holds no rate and no node's size, so a change of those seldom needs a new split."""

    claims: tuple[Claim, ...]
    cuts: tuple[Cut, ...]
    # The months that were closed under the rule of equal shares.
    equal: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        costs, servers = held(snapshot.controls(NodeCost)), held(snapshot.controls(ServerGpus))
        ends = {(at_us, record.node) for record, *times in (*costs, *servers) for at_us in times}
        closings = snapshot.controls(ClosedMonth)
        return cls(
            tuple(Claim(it.node, it.model, it.upstream, it.head, it.gpus, *times) for it, *times in servers),
            tuple(Cut(*end) for end in sorted(ends) if end[0] % QUARTER_US and end[0] != END_OF_TIME_US),
            tuple(_times(closing.since, closing.until) for closing in closings if closing.gpu_rule == "equal"),
        )

    def within(self, from_us: int, to_us: int) -> Layout:
        """Only what bears on that stretch, and in a form that changes only if that does."""

        def clipped(start_us: int, end_us: int) -> tuple[int, int]:
            return max(start_us, from_us), min(end_us, to_us)

        claims = (Claim(*claim[:-2], *clipped(*claim[-2:])) for claim in self.claims)
        return Layout(
            tuple(sorted((claim for claim in claims if claim.from_us < claim.to_us), key=repr)),
            tuple(cut for cut in self.cuts if from_us < cut.at_us < to_us),
            tuple(sorted(clipped(*month) for month in self.equal if overlaps([month], from_us, to_us))),
        )


def cost_periods(snapshot: Snapshot) -> set[tuple[int, int]]:
    """The stretches in which some node has a cost. Others need no split."""
    return {(from_us, to_us) for _, from_us, to_us in held(snapshot.controls(NodeCost))}


def overlaps(stretches: Iterable[tuple[int, int]], from_us: int, to_us: int) -> bool:
    return any(start_us < to_us and end_us > from_us for start_us, end_us in stretches)


def held(records: Sequence[Any]) -> list[tuple[Any, int, int]]:
    """Each dated record that ever holds, with the start and the end of that time."""
    dated = [period for timeline in timelines(records).values() for period in periods(timeline)]
    return [(record, *_times(record.valid_from, until)) for record, until in dated if until != record.valid_from]


def _times(since: datetime, until: datetime | None) -> tuple[int, int]:
    return to_microseconds(since), to_microseconds(until) if until else END_OF_TIME_US
