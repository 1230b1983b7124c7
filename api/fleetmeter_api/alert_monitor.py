"""The coordinator's watch over the fleet: it runs each check for alerts when that is due, and each receiver's sending.

Each runs as a task of its own, so that a slow report or a silent receiver delays nothing else.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

import duckdb
from fastapi import FastAPI, HTTPException

from fleetmeter_api.pipeline import PipelineWatch
from fleetmeter_api.report_runner import ReportRunner
from fleetmeter_control.alerts.dispatcher import Dispatcher
from fleetmeter_control.alerts.files import saved_alerts
from fleetmeter_control.coordinator import Coordinator
from fleetmeter_core.alerts import fleet_rules, money_rules
from fleetmeter_core.alerts.alert import Alert, AlertKind, Symptom
from fleetmeter_core.alerts.money_rules import BudgetUse
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.policy import SpendLimit
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports import alert_evidence

TICK_S = 2
# After a check, rest this many times as long as it took, but not so long that an alert comes late.
REST_FACTORS = {"fleet": 0, "balances": 10, "ledger": 50}
# While the ledger keeps changing, each rest of a check that reads it is twice the last.
REST_MAX = timedelta(seconds=24)
# While no call and no change is stored, only the passing of time can alter what the ledger says.
UNCHANGED_REST = timedelta(minutes=1)

log = logging.getLogger(__name__)


@dataclass
class _Check:
    kinds: tuple[AlertKind, ...]
    find: Callable[[datetime], Awaitable[Iterable[Symptom]]]
    # The fleet's state is cheap to look at, and its alerts' delays count on a look at every tick. Balances also have
    # the calls that the ledger still lacks.
    source: Literal["fleet", "balances", "ledger"]
    # When it last began, what the ledger held then, and how long it rests from then on.
    began_at: datetime | None = None
    books: object = None
    rest: timedelta = timedelta()

    def is_due(self, now: datetime, books: object) -> bool:
        if self.began_at is None or self.source == "fleet":
            return True
        is_unchanged = self.source == "ledger" and books == self.books
        return abs(now - self.began_at) >= (UNCHANGED_REST if is_unchanged else self.rest)

    def note_run(self, now: datetime, books: object, *, took: timedelta) -> None:
        rest = REST_FACTORS[self.source] * took
        if self.source == "ledger" and self.began_at and (now - self.began_at - self.rest).total_seconds() < 3 * TICK_S:
            rest = max(rest, 2 * self.rest)
        self.began_at, self.books, self.rest = now, books, took + min(rest, REST_MAX)


class AlertMonitor:
    def __init__(
        self,
        ledger: Ledger,
        coordinator: Coordinator,
        pipeline: PipelineWatch,
        reports: ReportRunner,
        clock: Callable[[], datetime] = fleet_clock.now,
    ) -> None:
        self._ledger, self._coordinator, self._pipeline, self._reports = ledger, coordinator, pipeline, reports
        self._clock, self._history = clock, alert_evidence.SpendHistory()
        self._judge = alert_evidence.Verdicts()
        self._snapshot = ledger.snapshot()
        self._dispatcher: Dispatcher | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._failing: set[str] = set()
        self._checks = [
            _Check(("node_down", "server_down", "out_of_money"), self._fleet, "fleet"),
            _Check(("pipeline_stuck",), self._stalls, "fleet"),
            _Check(("budget_low", "budget_spent"), self._budgets, "balances"),
            _Check(("budget_forecast",), self._forecasts, "ledger"),
            _Check(("spend_spike",), self._spikes, "ledger"),
            _Check(("unpriced_calls",), self._unpriced, "ledger"),
            _Check(("bad_verdict",), self._verdicts, "ledger"),
        ]

    async def open_alerts(self) -> list[Alert]:
        """A standby answers from what the coordinator has saved."""
        if self._dispatcher and self._dispatcher.is_leading():
            return self._open()
        return (await asyncio.to_thread(saved_alerts, self._coordinator.state)).open

    async def run(self) -> None:
        while True:
            await self._logging_failure("look for alerts", self.tick)
            await asyncio.sleep(TICK_S)

    async def tick(self) -> None:
        if not self._coordinator.is_leading:
            return
        if self._dispatcher is None or not self._dispatcher.is_leading():
            state, leads = self._coordinator.state, partial(self._leads, self._coordinator.lease.term)
            saved = await asyncio.to_thread(saved_alerts, state)
            self._dispatcher = Dispatcher(self._ledger.storage, state, saved, leads)
        books = await asyncio.to_thread(self._read_books)
        dispatcher, now = self._dispatcher, self._clock()
        dispatcher.follow(self._snapshot, now)
        for check in self._checks:
            if check.is_due(now, books):
                self._start(f"check for {check.kinds[0]}", partial(self._run_check, dispatcher, check, books))
        self._send(dispatcher)

    async def settle(self, *, cancel: bool = False) -> None:
        """Wait for all that ticks have begun."""
        while self._tasks:
            for task in self._tasks.values() if cancel else ():
                task.cancel()
            await asyncio.wait(self._tasks.values())

    def _leads(self, term: int | None) -> bool:
        return self._coordinator.is_leading and self._coordinator.lease.term == term

    def _open(self) -> list[Alert]:
        return list(self._dispatcher.tracker.open.values()) if self._dispatcher else []

    def _read_books(self) -> object:
        """What the checks of the ledger depend on. An idle fleet's GPU samples make commits, and leave this alone."""
        snapshot = self._snapshot = self._ledger.snapshot()
        return snapshot.files("call"), snapshot.files("control")

    def _start(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(self._logging_failure(name, work))
            self._tasks[name].add_done_callback(lambda task: self._tasks.pop(name))

    def _send(self, dispatcher: Dispatcher) -> None:
        for id_ in dispatcher.receivers_due(self._clock()):
            self._start(f"send alerts to {id_}", partial(dispatcher.send, id_, self._clock))

    async def _run_check(self, dispatcher: Dispatcher, check: _Check, books: object) -> None:
        """One that fails leaves its alerts as they are."""
        now = self._clock()
        try:
            symptoms = list(await check.find(now))
        finally:
            check.note_run(now, books, took=self._clock() - now)
        dispatcher.observe(check.kinds, symptoms, now)
        await dispatcher.save()
        self._send(dispatcher)

    async def _logging_failure(self, task: str, work: Callable[[], Awaitable[None]]) -> None:
        """A failure is logged once, until the task next succeeds."""
        try:
            await work()
            self._failing.discard(task)
        except Exception as error:
            if task not in self._failing:
                is_foreseen = isinstance(error, FleetmeterError | OSError | HTTPException | duckdb.Error)
                log.error("This API cannot %s: %s", task, error, exc_info=not is_foreseen)
            self._failing.add(task)

    async def _fleet(self, now: datetime) -> Iterable[Symptom]:
        fleet = await self._coordinator.fleet_state()
        return (
            *fleet_rules.node_symptoms(fleet.nodes, self._open()),
            *fleet_rules.process_symptoms(fleet.roles),
            *(fleet_rules.empty_account_symptom(it.credential) for it in fleet.credentials if it.out_of_money),
        )

    async def _stalls(self, now: datetime) -> Iterable[Symptom]:
        pipeline, fleet = await self._pipeline.look(), await self._coordinator.fleet_state()
        stalled_s = max((lag.stalled_s for lag in pipeline.lags), default=0)
        return fleet_rules.pipeline_symptoms(stalled_s, kafka_is_down=bool(pipeline.kafka_error), roles=fleet.roles)

    async def _budgets(self, now: datetime) -> Iterable[Symptom]:
        uses = await self._budget_uses()
        return (symptom for use in uses for symptom in money_rules.budget_symptoms(use, self._snapshot.billing))

    async def _forecasts(self, now: datetime) -> Iterable[Symptom]:
        uses = await self._budget_uses()
        return await self._reports.run(lambda reader: self._history.forecasts(reader, uses, now)) if uses else []

    async def _spikes(self, now: datetime) -> Iterable[Symptom]:
        return await self._reports.run(lambda reader: self._history.spikes(reader, now))

    async def _unpriced(self, now: datetime) -> Iterable[Symptom]:
        return await self._reports.run(lambda reader: alert_evidence.unpriced(reader, now))

    async def _verdicts(self, now: datetime) -> Iterable[Symptom]:
        judgements = await self._reports.run(lambda reader: self._judge.judgements(reader, now))
        return fleet_rules.verdict_symptoms(judgements, self._open())

    async def _budget_uses(self) -> list[BudgetUse]:
        """With the calls that have yet to reach the ledger."""
        if not await asyncio.to_thread(self._snapshot.controls, Budget):
            return []
        return [
            BudgetUse(
                SpendLimit(row["tenant"], row["job"], row["per"], row["limit"], row["user"], row["key_id"]),
                row["spent"],
                row["resets_at"],
            )
            for row in (await self._coordinator.budget_rows()).to_pylist()
        ]


@contextlib.asynccontextmanager
async def monitoring(app: FastAPI) -> AsyncIterator[None]:
    state = app.state
    monitor = state.alerts = AlertMonitor(state.ledger, state.coordinator, state.pipeline, state.reports)
    running = asyncio.create_task(monitor.run())
    try:
        yield
    finally:
        running.cancel()
        await monitor.settle(cancel=True)
