"""Drops the detail of calls in months that are closed and old: who made each, and which repeated which.

Each call keeps its row. A late call or a corrected rate can then still correct its month to the cent, and a call that
is sent again is still known.
"""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.finance import ClosedMonth
from fleetmeter_core.history import latest
from fleetmeter_core.times import to_microseconds
from fleetmeter_streams.deduplicate import DROPPED_DETAIL
from fleetmeter_streams.forget import with_nulls
from fleetmeter_streams.redact import Redaction
from fleetmeter_warehouse.columns import Flags, flags, integers
from fleetmeter_warehouse.ledger import DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import day_bounds_us

_DETAIL = {
    "call": DROPPED_DETAIL,
    "observation": DROPPED_DETAIL,
    "gpu_split": ("user", "key_id", "tags"),
    "reject": ("fields",),
}


class Retention:
    def __init__(self, ledger: Ledger, months: int) -> None:
        self._ledger, self._months = ledger, months
        self._rule: _Rule | None = None
        # Files never change, so one that has nothing to drop is read once.
        self._done: set[DataFile] = set()

    def work(self) -> bool:
        """Rewrite one day, and say whether any was due."""
        snapshot = self._ledger.snapshot()
        if (rule := _Rule.of(snapshot, self._months)) != self._rule:
            self._rule, self._done = rule, set()
        for file in filter(rule.may_reach, _files_with_detail(snapshot)):
            if file not in self._done and rule.dropped(snapshot, file):
                return self._drop_day(rule, file.day)
            self._done.add(file)
        return False

    def _drop_day(self, rule: _Rule, day: date) -> bool:
        # The split of GPU time must go on agreeing with the calls, and its files hold those of other days too.
        first_us, last_us = day_bounds_us(day)
        spans_us = {(max(since_us, first_us), min(until_us, last_us + 1)) for since_us, until_us in rule.spans_us}
        redaction = Redaction(replace(rule, spans_us=frozenset(spans_us)).without_detail)
        return redaction.commit(self._ledger, lambda snapshot: by_day(_files_with_detail(snapshot)).get(day, []))


def _files_with_detail(snapshot: Snapshot) -> list[DataFile]:
    return [*snapshot.files("call"), *snapshot.files("observation"), *snapshot.files("reject")]


@dataclass(frozen=True)
class _Rule:
    spans_us: frozenset[tuple[int, int]]
    # A budget for all time must go on counting what its user or its key has spent.
    kept: frozenset[tuple[str, str]]

    @classmethod
    def of(cls, snapshot: Snapshot, months: int) -> _Rule:
        today = datetime.now(UTC).astimezone(snapshot.billing.zone)
        year, month = divmod(today.year * 12 + today.month - 1 - months, 12)
        old = (closing for closing in snapshot.controls(ClosedMonth) if closing.month < f"{year:04}-{month + 1:02}")
        budgets = [b for b in latest(snapshot.controls(Budget)).values() if b.per == "total" and b.limit is not None]
        return cls(
            frozenset((to_microseconds(closing.since), to_microseconds(closing.until)) for closing in old),
            frozenset((name, value) for b in budgets for name in ("user", "key_id") if (value := getattr(b, name))),
        )

    def may_reach(self, file: DataFile) -> bool:
        return any(file.first_us < until_us and file.last_us >= since_us for since_us, until_us in self.spans_us)

    def dropped(self, snapshot: Snapshot, file: DataFile) -> dict[str, Flags]:
        """The columns that have values to lose, each with those rows."""
        time = "rejected_at" if file.kind == "reject" else "ended_at"
        rows = snapshot.store.read(file, [time, *_DETAIL[file.kind]])
        times_us, is_old = integers(rows[time]), np.zeros(len(rows), bool)
        for since_us, until_us in self.spans_us:
            is_old |= (times_us >= since_us) & (times_us < until_us)
        dropped = {name: is_old & flags(rows[name].is_valid()) for name in _DETAIL[file.kind]}
        for name in dropped:
            if kept := [value for column, value in self.kept if column == name]:
                dropped[name] &= ~flags(pc.is_in(rows[name], pa.array(kept)))
        return {name: where for name, where in dropped.items() if where.any()}

    def without_detail(self, snapshot: Snapshot, file: DataFile) -> pa.Table | None:
        if not (dropped := self.dropped(snapshot, file)):
            return None
        rows = snapshot.store.read(file)
        for name, where in dropped.items():
            rows = with_nulls(rows, name, where)
        return rows
