"""Refuses the changes that could be applied only to the single calls that retention has summed up."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from fleetmeter_core.events.chargeback import CostCenter, Markup
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import Billing, NodeCost, ServerGpus
from fleetmeter_core.events.imports import Void
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.events.reassignments import Reassignment, ReassignmentUndone
from fleetmeter_core.history import timelines
from fleetmeter_core.quantities import undated
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.summed import first_within_sums, is_summed, summed_days, summed_until

_DATED = Price | ExchangeRate | NodeCost | ServerGpus | Markup | CostCenter
_MODELS = ("model", "served_model", "advisor_model")
_COLUMNS = ["provider", *_MODELS, "tenant", "original_tenant", "node", "import_id"]
_DAY = timedelta(days=1)


class SummedGuard:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._days = snapshot, sorted(summed_days(snapshot))
        self._values: dict[DataFile, dict[str, set[str | None]]] = {}

    def refusal(self, event: ControlEvent) -> str | None:
        if not self._days:
            return None
        if (day := self._first_day_changed(event)) is not None:
            end = summed_until(self._snapshot)
            advice = f"Let it start at {end:%Y-%m-%dT%H:%MZ} or later, and book" if _has_start(event) else "Book"
            return (
                f"it needs the single calls of {day:%Y-%m}, which retention has summed up. "
                f"{advice} any difference with `fleetmeter adjust`"
            )
        if isinstance(event, _DATED) and (at := first_within_sums(self._snapshot, self._new_times(event))):
            zone = self._snapshot.billing.zone
            return (
                f"retention has kept only the sums of {at.astimezone(zone):%Y-%m-%d}, so nothing can begin or end "
                f"within that day. Give a midnight in {zone.key}"
            )
        return None

    def _first_day_changed(self, event: ControlEvent) -> date | None:
        snapshot = self._snapshot
        match event:
            case Billing() if (event.currency, event.timezone) != (
                snapshot.billing.currency,
                snapshot.billing.timezone,
            ):
                return self._days[0]
            case ExchangeRate() | ServerGpus():
                return next(iter(self._days_within(*self._reach(event))), None)
            case Price():
                sums = self._sums_within(*self._reach(event))
                return next((day for day, values in sums if self._may_price(event, values)), None)
            case Void():
                sums = self._sums_within(None, None)
                return next((day for day, values in sums if event.import_id in values["import_id"]), None)
            case Reassignment():
                # A tenant may have had calls that a later reassignment moved on.
                moves = snapshot.controls(Reassignment)
                was_given = any(move.to == event.tenant and move.id != event.id for move in moves)
                for day, values in self._sums_within(event.since, event.until):
                    if was_given or event.tenant in values["tenant"] | values["original_tenant"]:
                        return day
            case ReassignmentUndone():
                moves = [move for move in snapshot.controls(Reassignment) if move.id == event.reassignment_id]
                return self._first_day_changed(moves[0]) if moves else None
        return None

    def _reach(self, event: Any) -> tuple[datetime, datetime | None]:
        """A dated record bears on the time up to the next one about its subject."""
        starts = (it.valid_from for it in self._snapshot.controls(type(event)) if it.subject == event.subject)
        return event.valid_from, min((at for at in starts if at > event.valid_from), default=None)

    def _new_times(self, event: Any) -> set[datetime | None]:
        """The sums were cut wherever a record about the same subject began or ended."""

        def times(records: Sequence[Any]) -> set[datetime | None]:
            return {getattr(record, name, None) for record in records for name in ("valid_from", "valid_until")}

        stored: list[Any] = self._snapshot.controls(type(event))
        return times([event]) - times(timelines(stored).get(event.subject, []))

    def _may_price(self, price: Price, values: dict[str, set[str | None]]) -> bool:
        models = {model for name in _MODELS for model in values[name] if model}
        models |= {it.same_as for it in self._snapshot.controls(Price) if it.same_as and it.model in models}
        in_scope = all(getattr(price, name) in (None, *values[name]) for name in ("provider", "tenant", "node"))
        return in_scope and price.model in (*models, *map(undated, models))

    def _days_within(self, since: datetime | None, until: datetime | None) -> list[date]:
        starts = {day: datetime.combine(day, time(), UTC) for day in self._days}
        return [day for day, at in starts.items() if (not since or since < at + _DAY) and (not until or at < until)]

    def _sums_within(
        self, since: datetime | None, until: datetime | None
    ) -> Iterator[tuple[date, dict[str, set[str | None]]]]:
        """Each file of sums: its day, and the values in each of its columns."""
        snapshot, days = self._snapshot, set(self._days_within(since, until))
        for file in snapshot.files("call") if days else ():
            if file.day in days and is_summed(snapshot, file):
                if file not in self._values:
                    rows = snapshot.store.read(file, _COLUMNS)
                    self._values[file] = {name: set(rows[name].unique().to_pylist()) for name in _COLUMNS}
                yield file.day, self._values[file]


def _has_start(event: ControlEvent) -> bool:
    return isinstance(event, _DATED | Reassignment)
