"""How a kind of measured event is declared. The stream, the ledger and the views follow from the declaration."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from fleetmeter_core.events.fields import CLOCK_LEAD_MAX, Event, type_name


class Counts(Protocol):
    def __call__(self, field: str, *, null: int = 0) -> Any:
        """A whole-number field of all the events in a batch, as an array. `null` stands in where it has no value."""


# For each rule, the reason to reject an event, and an array that is true for the events that break the rule.
Checks = Callable[[Counts], Iterable[tuple[str, Any]]]


@dataclass(frozen=True, eq=False)
class EventKind:
    event: type[Event]
    # The DuckDB view that shows the events, and its comment.
    view: str
    comment: str
    # The field that decides an event's day.
    time: str
    # With the time, these fields tell a new event from one that was sent again.
    identity: tuple[str, ...]
    # The field that says when the event began, if it has a length.
    start: str | None = None
    checks: Checks = lambda counts: ()
    # An event that travels in the same record with the same id, and adds its fields to this one's row.
    detail: type[Event] | None = None
    # How far ahead of the worker's clock an event may be, if it comes from a spool or Kafka.
    logged_lead_max: timedelta = CLOCK_LEAD_MAX

    @property
    def name(self) -> str:
        return type_name(self.event)
