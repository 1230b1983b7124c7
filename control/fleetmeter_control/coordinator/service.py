"""The running coordinator. It answers from memory, and reads the ledger on threads that no query can occupy."""

import asyncio
import contextlib
import fcntl
import logging
import secrets
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from time import monotonic

import duckdb
import pyarrow as pa

from fleetmeter_control.coordinator.authorizer import Authorizer
from fleetmeter_control.coordinator.balances import Balances, LedgerCheck
from fleetmeter_control.coordinator.fleet import Addresses, Fleet
from fleetmeter_control.coordinator.journal import ReservationJournal
from fleetmeter_control.policy import policy_in
from fleetmeter_core.budgets import Account
from fleetmeter_core.coordination import (
    FOLDER_TOKEN_PREFIX,
    HEARTBEAT_INTERVAL_S,
    Heartbeat,
    HeartbeatReply,
    ReservationReply,
    ReservationRequest,
)
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import Policy, SpendLimit
from fleetmeter_core.price_book import PriceBook
from fleetmeter_core.settings import Settings
from fleetmeter_transport.coordinator_files import Access, access_file, coordinator_folder, keep_policy
from fleetmeter_warehouse.caps import Standing, standing_caps
from fleetmeter_warehouse.ledger import Ledger, Snapshot
from fleetmeter_warehouse.reports.budgets import budget_rows
from fleetmeter_warehouse.reports.spend import Spend

WATCH_INTERVAL_S = 0.5
IN_FORCE_WAIT_S = 6 * HEARTBEAT_INTERVAL_S


log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, settings: Settings, ledger: Ledger, journal: ReservationJournal, *, is_primary: bool) -> None:
        # A second API on one data folder only answers queries: two coordinators would each grant the same money.
        self.is_primary = is_primary
        self.folder_token = FOLDER_TOKEN_PREFIX + secrets.token_hex(24)
        billing = ledger.snapshot().billing
        self.balances = Balances(journal, billing.zone, settings.coordinator.hold_lease_s, now=monotonic())
        self.fleet = Fleet(settings.aimd, now=monotonic())
        self._authorizer = Authorizer(self.balances, billing.currency)
        self._settings, self._ledger = settings, ledger
        self._spend = Spend()
        self._snapshot: Snapshot | None = None
        self._checked: Snapshot | None = None
        self._check_due = asyncio.Event()
        # Watching and checking each take one thread, so that a long check of the ledger holds up no revocation.
        self._threads = ThreadPoolExecutor(2, "coordinator")
        self._watching, self._checking = asyncio.Lock(), asyncio.Lock()

    @property
    def policy(self) -> Policy:
        return self._authorizer.policy

    def listening_at(self, url: str) -> None:
        """Let the proxies that share the data folder find this coordinator, with no setting and no key."""
        if self.is_primary:
            access_file(self._settings.data_dir).write(Access(url, self.folder_token))

    def heartbeat(self, heartbeat: Heartbeat, addresses: Addresses) -> HeartbeatReply:
        now = monotonic()
        self.balances.settle(heartbeat.settled)
        self.balances.reserve(heartbeat.renewed, now)
        if heartbeat.settled:
            self._authorizer.review()
            if self._authorizer.has_waiting:
                self._check_due.set()
        reply = self.fleet.answer(heartbeat, addresses, now)
        if self.fleet.needs_policy(heartbeat, self.policy.version, now):
            reply.policy = self.policy
        return reply

    async def reserve(self, request: ReservationRequest) -> ReservationReply:
        quote = self._authorizer.quote(request)
        if quote.reservation is None:
            # The price may have been set a moment ago.
            await self.watch()
            quote = self._authorizer.quote(request)
        return await self._authorizer.decide(request, quote, self._check_due)

    async def budget_rows(self, tenant: str | None) -> pa.Table:
        def spent_and_reserved(budget: SpendLimit, today: date) -> tuple[int, int]:
            spent, unsure, reserved = self.balances.of(budget, today) or (0, 0, 0)
            return spent, unsure + reserved

        await self.watch()
        # The check of the ledger that follows covers these budgets, whatever is committed meanwhile.
        budgets = [budget for budget in self.policy.budgets if tenant in (None, budget.tenant)]
        await self._check()
        return budget_rows(budgets, self.balances.zone, spent_and_reserved)

    async def put_in_force(self) -> None:
        """Return once every live proxy follows the newest commit's policy, or has had ample time to."""
        await self.watch()
        await self._check()
        give_up_at = monotonic() + IN_FORCE_WAIT_S
        while not self.fleet.all_follow(self.policy.version) and monotonic() < give_up_at:
            await asyncio.sleep(0.02)

    async def watch(self) -> None:
        async with self._watching:
            if news := await self._in_thread(self._read_news):
                self._snapshot, self._authorizer.policy, self._authorizer.price_book, self.fleet.caps = news
                self._authorizer.currency = self._snapshot.billing.currency

    async def run(self) -> None:
        try:
            await asyncio.gather(_repeat(self._tick), _repeat(self._check_when_due))
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    async def _tick(self) -> None:
        await asyncio.sleep(WATCH_INTERVAL_S)
        self.fleet.forget_silent(monotonic())
        self.balances.expire(monotonic())
        self._authorizer.review()
        await self.watch()
        if self._snapshot is not self._checked or self.balances.has_unsure:
            self._check_due.set()

    async def _check_when_due(self) -> None:
        await self._check_due.wait()
        self._check_due.clear()
        await self._check()

    async def _check(self) -> None:
        async with self._checking:
            snapshot = self._snapshot
            if snapshot is None or (snapshot is self._checked and not self.balances.has_unsure):
                return
            sought = self.balances.settled_calls(only_unsure=snapshot is self._checked)
            self.balances.apply(await self._in_thread(lambda: self._read_check(snapshot, sought)))
            self._checked = snapshot
            self._authorizer.review()

    def _read_news(self) -> tuple[Snapshot, Policy, PriceBook, dict[str, Standing]] | None:
        snapshot = self._ledger.snapshot()
        if snapshot is self._snapshot:
            return None
        policy = policy_in(snapshot)
        if self.is_primary:
            try:
                keep_policy(self._settings, policy)
            except OSError as error:
                log.error(
                    "Cannot keep the policy in %s: %s", coordinator_folder(self._settings.data_dir), error.strerror
                )
        return snapshot, policy, snapshot.price_book, standing_caps(snapshot)

    def _read_check(self, snapshot: Snapshot, sought: Mapping[str, Call]) -> LedgerCheck:
        accounts = {Account(budget.tenant, budget.job) for budget in policy_in(snapshot).budgets}
        booked = self._spend.totals(snapshot, accounts)
        return LedgerCheck(
            accounts,
            booked,
            snapshot.price_book,
            set(sought),
            self._spend.booked(snapshot, sought),
            snapshot.billing.zone,
        )

    async def _in_thread[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


@contextlib.asynccontextmanager
async def running_coordinator(settings: Settings, ledger: Ledger) -> AsyncIterator[Coordinator]:
    folder = coordinator_folder(settings.data_dir)
    with contextlib.ExitStack() as stack:
        is_primary = _claim(folder, stack)
        journal = stack.enter_context(
            contextlib.closing(ReservationJournal(folder / "holds.sqlite" if is_primary else None))
        )
        if is_primary:
            stack.callback(access_file(settings.data_dir).path.unlink, missing_ok=True)
        coordinator = Coordinator(settings, ledger, journal, is_primary=is_primary)
        await coordinator.watch()
        running = asyncio.create_task(coordinator.run())
        try:
            yield coordinator
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running


def _claim(folder: Path, stack: contextlib.ExitStack) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        cause = "another API keeps them" if isinstance(error, BlockingIOError) else error.strerror
        log.warning("This API answers queries only, and keeps no budgets in %s: %s.", folder, cause)
        return False
    return True


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    """A ledger or a disk that fails is named once. Meanwhile the coordinator goes on from what it knows."""
    failing = False
    while True:
        try:
            await step()
            failing = False
        except (FleetmeterError, OSError, duckdb.Error, sqlite3.Error) as error:
            if not failing:
                log.error("The coordinator cannot keep up with the ledger: %s", " ".join(str(error).split()))
            failing = True
        except Exception:
            # If this loop ended, revoked keys would stay in force with nobody the wiser.
            log.exception("The coordinator failed to follow the ledger.")
