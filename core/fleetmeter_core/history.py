"""Which of the control events about one subject holds: now, or for dated records at a given time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any, Protocol

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import NodeCost

Subject = tuple[Any, ...]


class DatedRecord(Protocol):
    """A control event that holds from a given time on, such as a price."""

    @property
    def valid_from(self) -> datetime: ...
    @property
    def when(self) -> datetime: ...
    @property
    def order(self) -> tuple[datetime, str]: ...
    @property
    def subject(self) -> Subject: ...


def latest[Control: ControlEvent](events: Iterable[Control]) -> dict[Subject, Control]:
    """The event that holds for each subject."""
    return {event.subject: event for event in sorted(events, key=lambda event: event.order)}


def timelines[Dated: DatedRecord](events: Iterable[Dated]) -> dict[Subject, list[Dated]]:
    """Each subject's records by date. A record is corrected, and left out, by a later one with its `valid_from`."""
    standing: dict[Subject, dict[datetime, Dated]] = defaultdict(dict)
    for event in sorted(events, key=lambda event: (event.valid_from, event.order)):
        standing[event.subject][event.valid_from] = event
    return {subject: list(by_date.values()) for subject, by_date in standing.items()}


def periods[Dated: DatedRecord](timeline: Sequence[Dated]) -> Iterator[tuple[Dated, datetime | None]]:
    """Each record, and when it stops holding: at the next one, or at its own end if that is sooner."""
    for record, following in zip_longest(timeline, timeline[1:]):
        ends = (getattr(record, "valid_until", None), following.valid_from if following else None)
        yield record, min(filter(None, ends), default=None)


def record_at[Dated: DatedRecord](timeline: Sequence[Dated], at: datetime) -> Dated | None:
    count = bisect_right(timeline, at, key=lambda record: record.valid_from)
    if not count:
        return None
    record, until = next(periods(timeline[count - 1 : count + 1]))
    return record if until is None or at < until else None


def began_when_made(record: DatedRecord) -> bool:
    """Whether it was to hold at once. If it still lies ahead, its maker's clock was fast, and nobody scheduled it."""
    return record.valid_from <= record.when


def replaced_by(event: ControlEvent, earlier: Sequence[Any]) -> ControlEvent | None:
    """What held before the event, among the earlier ones of its type and subject."""
    if valid_from := getattr(event, "valid_from", None):
        return record_at(timelines(earlier).get(event.subject, []), valid_from)
    return latest(earlier).get(event.subject)


def node_cost_at(costs: Iterable[NodeCost], node: str, at: datetime) -> NodeCost | None:
    return record_at(node_timeline(costs, node), at)


def node_timeline(costs: Iterable[NodeCost], node: str) -> list[NodeCost]:
    return timelines(cost for cost in costs if cost.node == node).get((node,), [])
