"""An API's part in coordinating. It answers from memory, and reads the ledger on threads that no query can occupy.

Every API follows the ledger, so that a standby is ready. Only the holder of the lease answers proxies. It saves what it
knows in the shared state, from which a standby answers queries, and takes over.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial
from time import monotonic

import duckdb
import msgspec
import pyarrow as pa

from fleetmeter_control.coordinator.authorizer import Authorizer
from fleetmeter_control.coordinator.balances import Balances, LedgerCheck, Sought
from fleetmeter_control.coordinator.fleet import Fleet
from fleetmeter_control.coordinator.journal import ReservationJournal, read_journal
from fleetmeter_control.coordinator.member import FleetState
from fleetmeter_control.coordinator.peers import Addresses
from fleetmeter_control.coordinator.roles import Roster, read_presences
from fleetmeter_control.fleet_limiter import FleetLimiter
from fleetmeter_control.lease import RENEW_INTERVAL_S, Lease
from fleetmeter_control.policy import policy_in
from fleetmeter_core.budgets import account_of
from fleetmeter_core.clock import Pulse
from fleetmeter_core.coordination import (
    SILENCE_MAX_S,
    Heartbeat,
    HeartbeatReply,
    ReservationReply,
    ReservationRequest,
)
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import Policy, SpendLimit
from fleetmeter_core.price_book import PriceBook
from fleetmeter_core.settings import Settings
from fleetmeter_transport.coordinator_files import coordinator_folder, keep_policy
from fleetmeter_warehouse.caps import Standing, standing_caps
from fleetmeter_warehouse.ledger import Ledger, Snapshot
from fleetmeter_warehouse.ledger.catch_up import catching_up_until
from fleetmeter_warehouse.ledger.log import log_entry
from fleetmeter_warehouse.reports.budgets import budget_rows
from fleetmeter_warehouse.reports.spend import Spend
from fleetmeter_warehouse.shared_state import SharedState

WATCH_INTERVAL_S = 0.5
STANDBY_INTERVAL_S = 0.2
IN_FORCE_WAIT_S = SILENCE_MAX_S + 2 * WATCH_INTERVAL_S
# After this long without a tick, it is this process that was frozen, and not the proxies.
_FROZEN_S = 2
_FLEET_FILE = "fleet.json"

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, settings: Settings, ledger: Ledger, state: SharedState, lease: Lease) -> None:
        self.state, self.lease = state, lease
        # It beats each time that the ledger has been read.
        self.pulse = Pulse()
        self._settings, self._ledger = settings, ledger
        self._snapshot = ledger.snapshot()
        self._authorizer = Authorizer(self._balances_of(ReservationJournal({})), self._snapshot.billing.currency)
        self.fleet = Fleet(settings.aimd, now=monotonic())
        self.limiter = FleetLimiter()
        self._roster = Roster((), now=monotonic())
        # The term that the balances, the fleet and the roster were built for.
        self._term: int | None = None
        self._watched: Snapshot | None = None
        self._checked: tuple[Snapshot, Balances, set[str]] | None = None
        self._spend = Spend()
        self._check_due = asyncio.Event()
        self._ticked_at = monotonic()
        self._renewed_at, self._saved_fleet = 0.0, b""
        self._renewed_for: object = None
        self._in_force: Snapshot | None = None
        # Watching, checking and the lease each take one thread, so that a long check holds up neither of the others.
        self._threads = ThreadPoolExecutor(3, "coordinator")
        self._watching, self._checking, self._leasing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self.has_resigned = False

    @property
    def is_leading(self) -> bool:
        """Whether this API is the coordinator. It is never true of two at once, and may end at any `await`."""
        return self.lease.is_held and self.lease.term == self._term

    @property
    def problem(self) -> str | None:
        """Why this API can neither answer proxies nor pass them on, in words that need no key to be told."""
        if self.pulse.has_stalled:
            return "This API has stopped following the ledger."
        if not (self.is_leading or self.lease.other_holder):
            return "No API is the coordinator."
        return None

    @property
    def policy(self) -> Policy:
        return self._authorizer.policy

    def knows_token(self, digest: str) -> bool:
        """Whether it is the folder token of one of the fleet's APIs."""
        return self._roster.knows_token(digest)

    def heartbeat(self, heartbeat: Heartbeat, addresses: Addresses) -> HeartbeatReply:
        now, balances = monotonic(), self._authorizer.balances
        balances.settle(heartbeat.settled)
        balances.reserve(heartbeat.renewed, heartbeat.proxy, now)
        balances.hand_over(heartbeat.handed_over)
        reply = self.fleet.answer(heartbeat, addresses, now)
        while self.fleet.ended:
            balances.disown(self.fleet.ended.pop(), now)
        if heartbeat.settled:
            self._authorizer.review()
            if self._authorizer.has_waiting:
                self._check_due.set()
        if self.fleet.needs_policy(heartbeat, self.policy.version, now):
            reply.policy = self.policy
        return reply

    async def reserve(self, request: ReservationRequest) -> ReservationReply:
        # Until then, a proxy that has yet to report may hold money that the journal lacks.
        while self.fleet.is_warming_up(monotonic()):
            await asyncio.sleep(0.02)
        quote = self._authorizer.quote(request)
        if quote.anywhere.refusal:
            # The price may have been set a moment ago.
            await self.watch()
            quote = self._authorizer.quote(request)
        coordinator = self.fleet.id
        reply = await self._authorizer.decide(request, quote, self._check_due)
        return msgspec.structs.replace(reply, coordinator=coordinator)

    async def fleet_state(self) -> FleetState:
        """The nodes, the caps, and every role with its state. Any API knows them, a standby up to 2 s late."""
        if self.is_leading:
            return self._fleet_state()
        return await asyncio.to_thread(self.state.load, _FLEET_FILE, FleetState) or FleetState()

    async def budget_rows(self, tenant: str | None = None) -> pa.Table:
        def spent_and_reserved(budget: SpendLimit, today: date) -> tuple[int, int]:
            spent, *held = balances.of(budget, today) or (0, 0)
            return spent, sum(held)

        # The journal is read first, since a call leaves it only after the ledger has it.
        balances = self._authorizer.balances
        if not self.is_leading:
            balances = self._balances_of(ReservationJournal(await asyncio.to_thread(read_journal, self.state)))
        await self.watch()
        # The check of the ledger that follows covers these budgets, whatever is committed meanwhile.
        budgets = [budget for budget in self.policy.budgets if tenant in (None, budget.tenant)]
        await self._check(balances)
        return budget_rows(budgets, balances.zone, spent_and_reserved)

    async def put_in_force(self) -> None:
        """Return once every live proxy follows the newest commit's policy, or has had ample time to."""
        await self.watch()
        await self._check(self._authorizer.balances)
        give_up_at = monotonic() + IN_FORCE_WAIT_S
        while not self.fleet.all_follow(self.policy.version, monotonic()) and monotonic() < give_up_at:
            await asyncio.sleep(0.02)

    async def watch(self) -> None:
        async with self._watching:
            if news := await self._in_thread(self._read_news):
                self._snapshot, self._authorizer.policy, self._authorizer.price_book, self.fleet.caps = news
                self._watched, self._authorizer.currency = self._snapshot, self._snapshot.billing.currency
            self.pulse.beat()

    async def start(self) -> None:
        """An API that finds the lease free is the coordinator before it serves."""
        await self.watch()
        # The next attempt logs the cause.
        with contextlib.suppress(FleetmeterError):
            await self._tend_lease()

    async def run(self) -> None:
        await asyncio.gather(
            _repeat(self._tick, "follow the ledger"),
            _repeat(self._check_when_due, "follow the ledger"),
            _repeat(self._tend_lease_when_due, "hold the coordinator's lease"),
        )

    async def resign(self) -> None:
        """Save all that a successor needs, and let it take over at once."""
        self.has_resigned = True
        async with self._leasing:
            was_leading, self._term = self.is_leading, None
            self._authorizer.dismiss()
            with contextlib.suppress(FleetmeterError):
                if was_leading:
                    await self._save_journal()
                    await self._save_fleet()
                await self._in_thread(self.lease.release)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _tend_lease_when_due(self) -> None:
        await asyncio.sleep(STANDBY_INTERVAL_S if self.lease.term is None else WATCH_INTERVAL_S)
        await self._tend_lease()

    async def _tend_lease(self) -> None:
        async with self._leasing:
            if self.has_resigned:
                return
            if self.lease.term is None:
                await self._in_thread(self.lease.try_to_take)
            if (term := self.lease.term) is None:
                return
            if term != self._term and self.lease.is_held:
                await self._take_over(term)
            # The journal goes first, so that whatever is older than the lease is known to be saved.
            if term == self._term:
                await self._save_journal()
            in_force = self._in_force
            news = (in_force and in_force.all_controls, self.fleet.changes)
            if monotonic() - self._renewed_at >= RENEW_INTERVAL_S or news != self._renewed_for:
                began = monotonic()
                await self._in_thread(lambda: self.lease.renew(in_force=in_force.version if in_force else -1))
                self._renewed_at, self._renewed_for = began, news
                if self.is_leading:
                    await self._look_at_roster()
                    await self._save_fleet()
            if self.lease.term is None and self._term is not None:
                log.warning("Another API has taken over as the coordinator. This one stands by.")
                self._term = None
                self._authorizer.dismiss()
                self._authorizer.balances = self._balances_of(ReservationJournal({}))

    async def _take_over(self, term: int) -> None:
        entries = await self._in_thread(lambda: read_journal(self.state))
        saved = await self._in_thread(lambda: self.state.load(_FLEET_FILE, FleetState))
        # A call leaves the journal once the ledger has it, so the snapshot must be the later of the two.
        await self.watch()
        self._authorizer.balances = self._balances_of(ReservationJournal(entries, self.state, term))
        await self._save_journal()
        self._roster = Roster(saved.roles if saved else (), now=monotonic())
        await self._look_at_roster()
        fleet = Fleet(self._settings.aimd, saved, machine=self._settings.node, now=monotonic())
        fleet.caps = self.fleet.caps
        self.fleet, self.limiter = fleet, FleetLimiter()
        self._term, self._in_force, self._saved_fleet = term, None, b""
        self._check_due.set()

    async def _save_journal(self) -> None:
        if save := self._authorizer.balances.journal.saver():
            await self._in_thread(save)

    async def _save_fleet(self) -> None:
        if (content := msgspec.json.encode(self._fleet_state())) != self._saved_fleet:
            await self._in_thread(lambda: self.state.write(_FLEET_FILE, content))
            self._saved_fleet = content

    async def _look_at_roster(self) -> None:
        # Taken before the files are read, so that a freeze in between makes nobody look silent.
        now = monotonic()
        for file in self._roster.update(await self._in_thread(lambda: read_presences(self.state)), now):
            await self._in_thread(partial(self.state.delete, file))

    def _fleet_state(self) -> FleetState:
        state = self.fleet.state(monotonic())
        state.roles = sorted(state.roles + self._roster.roles(), key=lambda role: (role.role, role.name))
        return state

    async def _tick(self) -> None:
        await asyncio.sleep(WATCH_INTERVAL_S)
        now, balances = monotonic(), self._authorizer.balances
        if not self.is_leading or now - self._ticked_at > _FROZEN_S:
            self.fleet.pardon(now)
        else:
            self.fleet.tend(now)
            balances.expire(now, self.fleet.is_live, ledger_is_current=self._ledger_is_current())
            self._authorizer.review()
            if self._checked and self._checked[0] is self._snapshot and self.fleet.all_follow(self.policy.version, now):
                self._in_force = self._snapshot
        self._ticked_at = now
        await self.watch()
        self._check_due.set()

    def _ledger_is_current(self) -> bool:
        """Whether a call that is in a spool can be expected in the ledger within seconds."""
        has_worker = any((role.role, role.state) == ("worker", "up") for role in self._roster.roles())
        return has_worker and self.fleet.all_ship

    async def _check_when_due(self) -> None:
        await self._check_due.wait()
        self._check_due.clear()
        await self._check(self._authorizer.balances)

    async def _check(self, balances: Balances) -> None:
        async with self._checking:
            snapshot = self._snapshot
            is_repeat = self._checked is not None and self._checked[:2] == (snapshot, balances)
            sought = balances.sought(self.fleet.is_live, only_unsure=is_repeat)
            if self._checked and is_repeat and not sought.settled and sought.unsettled.keys() <= self._checked[2]:
                return
            lacked_spend = balances.may_lack_spend
            balances.apply(await self._in_thread(lambda: self._read_check(snapshot, sought)))
            if balances.may_lack_spend and not lacked_spend and self.is_leading:
                log.warning("The ledger is being restored. Calls under a budget wait until that has finished.")
            self._checked = snapshot, balances, set(sought.unsettled)
            self._authorizer.review()

    def _balances_of(self, journal: ReservationJournal) -> Balances:
        return Balances(journal, self._snapshot.billing.zone, self._settings.coordinator.hold_lease_s, now=monotonic())

    def _read_news(self) -> tuple[Snapshot, Policy, PriceBook, dict[str, Standing]] | None:
        snapshot = self._ledger.snapshot()
        if snapshot is self._watched:
            return None
        policy = policy_in(snapshot)
        try:
            keep_policy(self._settings, policy)
        except OSError as error:
            log.error("Cannot keep the policy in %s: %s", coordinator_folder(self._settings.data_dir), error.strerror)
        return snapshot, policy, snapshot.price_book, standing_caps(snapshot)

    def _read_check(self, snapshot: Snapshot, sought: Sought) -> LedgerCheck:
        policy = policy_in(snapshot)
        accounts = set(map(account_of, policy.budgets))
        found = self._spend.booked(snapshot, sought.settled) | self._spend.booked_by_id(snapshot, sought.unsettled)
        booked = self._spend.totals(snapshot, accounts)
        if found:
            # These calls now leave the journal, so a power cut must not take their commit too.
            self._ledger.storage.make_durable(log_entry(snapshot.version))
        zone, price_book, until = snapshot.billing.zone, snapshot.price_book, catching_up_until(snapshot)
        return LedgerCheck(
            accounts,
            booked,
            price_book,
            set(sought.settled),
            found,
            zone,
            policy.reassignments,
            policy.key_lines,
            until,
        )

    async def _in_thread[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


async def _repeat(step: Callable[[], Awaitable[None]], task: str) -> None:
    """A ledger or a disk that fails is named once. Meanwhile the coordinator goes on from what it knows."""
    failing = False
    while True:
        try:
            await step()
            failing = False
        except (FleetmeterError, OSError, duckdb.Error) as error:
            if not failing:
                log.error("This API cannot %s: %s", task, " ".join(str(error).split()))
            failing = True
        except Exception:
            # If this loop ended, revoked keys would stay in force with nobody the wiser.
            log.exception("This API failed to %s.", task)
