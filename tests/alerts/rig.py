"""The real monitor, ledger and delivery on a clock that the test moves. The fleet's state is the test's to set."""

from collections import defaultdict
from datetime import datetime, timedelta
from types import SimpleNamespace

import msgspec

from fleetmeter_api.alert_monitor import TICK_S, AlertMonitor
from fleetmeter_api.pipeline import Lag, Pipeline
from fleetmeter_api.report_runner import ReportRunner
from fleetmeter_control.coordinator.fleet import FleetState
from fleetmeter_control.operations.alerts import add_receiver
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_control.policy import policy_in
from fleetmeter_producers.simulated.history import history
from fleetmeter_warehouse.reports.budgets import booked_budget_rows
from fleetmeter_warehouse.shared_state import SharedState
from tests.support.books import Books, call, price, utc

WEEK = timedelta(days=7)


class Rig:
    def __init__(self, folder):
        self.books, self.now = Books(folder), utc("2026-12-15T10:30")
        self.fleet, self.stalled_since, self.kafka_error = FleetState(), None, None
        self.reports = ReportRunner(self.books.ledger, self.books.settings.api)
        self.store(price(provider="cloud", model="big", per_million_input=10**6))
        self.apis = []
        self.start_api()

    def seconds(self):
        return self.now.timestamp()

    def start_api(self, *, is_leading=True):
        coordinator = SimpleNamespace(
            is_leading=is_leading,
            lease=SimpleNamespace(term=len(self.apis)),
            state=SharedState(self.books.ledger.storage),
            fleet_state=self._fleet_state,
            budget_rows=self._budget_rows,
        )
        monitor = AlertMonitor(self.books.ledger, coordinator, self, self.reports, lambda: self.now)
        self.apis.append((coordinator, monitor))
        return coordinator, monitor

    def restart(self):
        self.apis.clear()
        self.start_api()

    def perform(self, operation, **values):
        with LedgerWriter(self.books.settings, "test") as writer:
            return operation(writer, **values)

    def add(self, receiver, **values):
        return self.perform(add_receiver, url=receiver.url, **values)

    def store(self, *events):
        assert not self.books.store(*events).rejects

    def spending(self, amount, ago=timedelta(seconds=1), **fields):
        """A call that costs so much."""
        return call(**{"provider": "cloud", "model": "big"} | fields, input_tokens=amount, ended_at=self.now - ago)

    async def run(self, seconds, step_s=TICK_S):
        for _ in range(seconds // step_s):
            self.now += timedelta(seconds=step_s)
            for _, monitor in self.apis:
                await monitor.tick()
                await monitor.settle()

    async def look(self):
        stalled_s = (self.now - self.stalled_since).total_seconds() if self.stalled_since else 0
        return Pipeline(None, [Lag("spool", 1, "bytes", stalled_s)], self.kafka_error)

    async def _fleet_state(self):
        return self.fleet

    async def _budget_rows(self):
        snapshot = self.books.snapshot()
        return booked_budget_rows(snapshot, list(policy_in(snapshot).budgets))


async def play_steady_week(rig, step, without=("l4-1",)):
    """The demo's last week, stored as it happens, after the month before it. Its one unsound node is left out."""
    rig.now = utc("2026-12-01T10:30")
    decisions, *servers, _ = history(rig.now + WEEK)
    by_step = defaultdict(list)
    for record in (record for record in servers if record.key not in without):
        for line in record.lines.splitlines():
            if ended_at := _ENDED_AT(line).ended_at:
                lines = by_step[max((ended_at - rig.now) // step, 0)]
            lines.append(line)
    rig.store(*decisions.lines.splitlines())
    for number in range(WEEK // step):
        rig.store(*by_step[number])
        await rig.run(step.seconds, step.seconds)


class _Dated(msgspec.Struct):
    """A timing has no time of its own, and follows its call."""

    ended_at: datetime | None = None


_ENDED_AT = msgspec.json.Decoder(_Dated).decode
