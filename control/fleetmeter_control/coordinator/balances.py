"""What each budget has left. A call is counted in exactly one of five places, and moves down the list:

reserved it is running, and counts at its worst case
lost     its proxy fell silent before settling it, so it counts at its worst case until the ledger has it
unsure   its proxy has settled it, and nobody has looked yet whether the ledger has it too
pending  the last check of the ledger did not find it in the ledger
booked   it is in the ledger's totals of the last check of the ledger

Reserved and unsure calls will soon count for less, so they can make a call wait. Only the others can refuse one.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from fleetmeter_control.coordinator.journal import OpenReservation, ReservationJournal
from fleetmeter_core.budgets import Account, BudgetPeriod, account_of, accounts_of, payer_of, period_of, periods_of
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.coordination import Reservation
from fleetmeter_core.events.reassignments import Reassignment
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.key_lines import KeyLines
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.price_book import PriceBook, to_picos

# A call that has not reached the ledger by then was lost with its node's disk.
UNBOOKED_KEPT = timedelta(days=31)
CLOSED_KEPT_MAX = 65_536


class Sought(NamedTuple):
    """What a check looks for in the ledger, by the reservation's id."""

    settled: Mapping[str, Call]
    # The id of a call whose proxy is silent, and when its money was reserved.
    unsettled: Mapping[str, tuple[str, datetime]]


class LedgerCheck(NamedTuple):
    """What one snapshot of the ledger says."""

    accounts: Set[Account]
    booked: Mapping[BudgetPeriod, int]
    price_book: PriceBook
    # The settled calls that were looked for in it, and all calls that were found, by reservation id.
    sought: Set[str]
    found: Set[str]
    zone: ZoneInfo
    reassignments: Sequence[Reassignment] = ()
    key_lines: KeyLines = {}  # noqa: RUF012
    # Set while a restore has yet to read the later calls again.
    catching_up_until: datetime | None = None


class Balance(NamedTuple):
    spent: int
    unsure: int
    reserved: int
    lost: int


@dataclass(slots=True)
class _Open:
    entry: OpenReservation
    renew_by: float
    lost: bool = False


@dataclass(slots=True)
class _Settled:
    # As the ledger will book it.
    call: Call
    picos: int
    sure: bool


class Balances:
    def __init__(self, journal: ReservationJournal, zone: ZoneInfo, lease_s: float, *, now: float) -> None:
        self.zone, self.journal = zone, journal
        self._lease_s = lease_s
        self._check = LedgerCheck(frozenset(), {}, PriceBook(()), frozenset(), frozenset(), zone)
        self._open: dict[str, _Open] = {}
        self._settled: dict[str, _Settled] = {}
        self._unsure_ids: set[str] = set()
        # So that a renewal or a request that was overtaken by its settlement opens no reservation.
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._reserved: Counter[Account] = Counter()
        self._lost: Counter[BudgetPeriod] = Counter()
        self._unsure: Counter[BudgetPeriod] = Counter()
        self._pending: Counter[BudgetPeriod] = Counter()
        for reservation_id, entry in journal.entries.items():
            if isinstance(entry, OpenReservation):
                self._put(_Open(entry, now + lease_s))
            else:
                self._close(reservation_id, entry)

    def of(self, budget: SpendLimit, today: date) -> Balance | None:
        """None until a check of the ledger has covered the budget's account."""
        account, period = account_of(budget), period_of(budget, today)
        if account not in self._check.accounts:
            return None
        spent = self._check.booked.get(period, 0) + self._pending[period]
        return Balance(spent, self._unsure[period], self._reserved[account], self._lost[period])

    @property
    def may_lack_spend(self) -> bool:
        return (until := self._check.catching_up_until) is not None and fleet_clock.now() < until

    @property
    def key_lines(self) -> KeyLines:
        return self._check.key_lines

    def covers(self, reservation: Reservation) -> bool:
        held = self._open.get(reservation.id)
        return held is not None and held.entry.reservation.picos >= reservation.picos

    def is_closed(self, reservation_id: str) -> bool:
        return reservation_id in self._closed or reservation_id in self._settled

    def reserve(self, reservations: Sequence[Reservation], proxy: str | None, now: float) -> None:
        """Open or renew. A reservation that this coordinator never heard of, or has let go, is opened again."""
        renewed, changes = [], {}
        for reservation in reservations:
            known = self._open.get(reservation.id)
            if known and self.covers(reservation):
                entry = known.entry if known.entry.proxy else replace(known.entry, proxy=proxy)
            elif self.is_closed(reservation.id):
                continue
            else:
                entry = OpenReservation(reservation, proxy, fleet_clock.now())
            renewed.append(entry)
            if not known or entry is not known.entry:
                changes[reservation.id] = entry
        self.journal.write(changes)
        for entry in renewed:
            self._put(_Open(entry, now + self._lease_s))

    def hand_over(self, proxies: Mapping[str, str | None]) -> None:
        """Name the proxy that must now settle each of these reservations."""
        changes = {id: replace(self._open[id].entry, proxy=proxy) for id, proxy in proxies.items() if id in self._open}
        self.journal.write(changes)
        for reservation_id, entry in changes.items():
            self._open[reservation_id].entry = entry

    def disown(self, proxy: str, now: float) -> None:
        """It has stopped or been restarted, so whatever calls it made are on their way to the ledger."""
        owned = [id for id, held in self._open.items() if held.entry.proxy == proxy]
        self.hand_over(dict.fromkeys(owned))
        for reservation_id in owned:
            self._open[reservation_id].renew_by = now + self._lease_s

    def settle(self, calls: Mapping[str, Call | None]) -> None:
        calls = {reservation_id: call for reservation_id, call in calls.items() if reservation_id not in self._settled}
        self.journal.write(calls)
        for reservation_id, call in calls.items():
            self._close(reservation_id, call)

    def expire(self, now: float, is_live: Callable[[str], bool], *, ledger_is_current: bool) -> None:
        """Of the reservations that nobody renews, let go of those that no call can have used. The rest are lost."""
        unused, oldest = [], fleet_clock.now() - UNBOOKED_KEPT
        for reservation_id, held in [each for each in self._open.items() if each[1].renew_by <= now]:
            proxy = held.entry.proxy
            if (is_live(proxy) if proxy else ledger_is_current) or held.entry.granted_at < oldest:
                unused.append(reservation_id)
            else:
                self._put(_Open(held.entry, now + self._lease_s, lost=True))
        self.journal.write(dict.fromkeys(unused))
        for reservation_id in unused:
            self._drop(reservation_id)

    def sought(self, is_live: Callable[[str], bool], *, only_unsure: bool) -> Sought:
        settled = {id: self._settled[id].call for id in (self._unsure_ids if only_unsure else self._settled)}
        entries = (held.entry for held in self._open.values())
        unsettled = {
            entry.reservation.id: (entry.reservation.call_id, entry.granted_at)
            for entry in entries
            if entry.reservation.call_id and not (entry.proxy and is_live(entry.proxy))
        }
        return Sought(settled, unsettled)

    def apply(self, check: LedgerCheck) -> None:
        """Take the ledger's totals, and in the same step stop counting the calls that are in them."""
        oldest = fleet_clock.now() - UNBOOKED_KEPT
        gone = check.found | {id for id in check.sought if self._settled[id].call.ended_at < oldest}
        self.journal.write(dict.fromkeys(gone))
        repriced = check.price_book is not self._check.price_book or check.reassignments != self._check.reassignments
        regrouped = check.zone != self.zone or check.key_lines != self.key_lines
        self._check = check
        if regrouped:
            self._count_again()
        for reservation_id in gone:
            self._close(reservation_id, None)
            if settled := self._settled.pop(reservation_id, None):
                self._count_settled(settled, -1)
        moved: Iterable[str] = self._settled if repriced else (check.sought & self._unsure_ids) - gone
        for reservation_id in moved:
            before, call = self._settled[reservation_id], self.journal.entries[reservation_id]
            assert isinstance(call, Call)
            self._count_settled(before, -1)
            self._settled[reservation_id] = self._priced(call, sure=before.sure or reservation_id in check.sought)
            self._count_settled(self._settled[reservation_id], +1)
        self._unsure_ids -= check.sought | gone

    def _count_again(self) -> None:
        self.zone = self._check.zone
        for totals in (self._reserved, self._lost, self._unsure, self._pending):
            totals.clear()
        for held in self._open.values():
            self._count_open(held, +1)
        for settled in self._settled.values():
            self._count_settled(settled, +1)

    def _put(self, held: _Open) -> None:
        self._drop(held.entry.reservation.id)
        self._open[held.entry.reservation.id] = held
        self._count_open(held, +1)

    def _drop(self, reservation_id: str) -> None:
        if held := self._open.pop(reservation_id, None):
            self._count_open(held, -1)

    def _close(self, reservation_id: str, call: Call | None) -> None:
        self._drop(reservation_id)
        self._closed[reservation_id] = None
        if len(self._closed) > CLOSED_KEPT_MAX:
            self._closed.popitem(last=False)
        if call is not None:
            self._settled[reservation_id] = settled = self._priced(call, sure=False)
            self._unsure_ids.add(reservation_id)
            self._count_settled(settled, +1)

    def _priced(self, call: Call, *, sure: bool) -> _Settled:
        if self._check.reassignments:
            call = replace(call, tenant=payer_of(call, self._check.reassignments, call.ended_at))
        return _Settled(call, to_picos(self._check.price_book.spend_of(call)), sure)

    def _count_open(self, held: _Open, sign: int) -> None:
        reservation = held.entry.reservation
        if held.lost:
            _add(self._lost, self._periods(reservation, held.entry.granted_at), sign * reservation.picos)
        else:
            _add(self._reserved, accounts_of(reservation, self.key_lines), sign * reservation.picos)

    def _count_settled(self, settled: _Settled, sign: int) -> None:
        periods = self._periods(settled.call, settled.call.ended_at)
        _add(self._pending if settled.sure else self._unsure, periods, sign * settled.picos)

    def _periods(self, spender: Reservation | Call, at: datetime) -> list[BudgetPeriod]:
        day = at.astimezone(self.zone).date()
        return [period for account in accounts_of(spender, self.key_lines) for period in periods_of(account, day)]


def _add[Key](totals: Counter[Key], keys: Iterable[Key], amount: int) -> None:
    for key in keys:
        totals[key] += amount
        if not totals[key]:
            del totals[key]
