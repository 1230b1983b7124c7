"""What each budget has left. A call is counted in exactly one of four places, and moves down the list:

reserved it is running, and counts at its worst case
unsure   its proxy has settled it, and nobody has looked yet whether the ledger has it too
pending  the last check of the ledger did not find it in the ledger
booked   it is in the ledger's totals of the last check of the ledger

The first two may overstate the spend, so they can make a call wait. Only the last two can refuse one.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fleetmeter_control.coordinator.journal import ReservationJournal
from fleetmeter_core.budgets import Account, BudgetPeriod, accounts_of, period_of, periods_of
from fleetmeter_core.coordination import Reservation
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.price_book import PriceBook, to_picos

# A settled call that has not reached the ledger by then was lost with its node's disk.
SETTLED_KEPT = timedelta(days=31)
CLOSED_KEPT_MAX = 65_536


class LedgerCheck(NamedTuple):
    """What one snapshot of the ledger says."""

    accounts: Set[Account]
    booked: Mapping[BudgetPeriod, int]
    price_book: PriceBook
    # The settled calls that were looked for in it, and those that were found, by reservation id.
    sought: Set[str]
    found: Set[str]
    zone: ZoneInfo


class Balance(NamedTuple):
    spent: int
    unsure: int
    reserved: int


@dataclass(slots=True)
class _Settled:
    call: Call
    picos: int
    sure: bool = False


class Balances:
    def __init__(self, journal: ReservationJournal, zone: ZoneInfo, lease_s: float, *, now: float) -> None:
        self.zone = zone
        self._journal, self._lease_s = journal, lease_s
        self._check = LedgerCheck(frozenset(), {}, PriceBook(()), frozenset(), frozenset(), zone)
        self._reservations: dict[str, tuple[Reservation, float]] = {}
        self._settled: dict[str, _Settled] = {}
        self._unsure_ids: set[str] = set()
        # So that a renewal or a request that was overtaken by its settlement opens no reservation.
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._reserved: Counter[Account] = Counter()
        self._unsure: Counter[BudgetPeriod] = Counter()
        self._pending: Counter[BudgetPeriod] = Counter()
        for reservation_id, entry in journal.entries():
            if isinstance(entry, Reservation):
                self._open(entry, now)
            else:
                self._close(reservation_id, entry)

    def of(self, budget: SpendLimit, today: date) -> Balance | None:
        """None until a check of the ledger has covered the budget's account."""
        account, period = Account(budget.tenant, budget.job), period_of(budget, today)
        if account not in self._check.accounts:
            return None
        return Balance(
            self._check.booked.get(period, 0) + self._pending[period], self._unsure[period], self._reserved[account]
        )

    def is_closed(self, reservation_id: str) -> bool:
        return reservation_id in self._closed or reservation_id in self._settled

    def reserve(self, reservations: Sequence[Reservation], now: float) -> None:
        """Open or renew. A reservation that lapsed while its proxy was cut off is opened again."""
        reservations = [reservation for reservation in reservations if not self.is_closed(reservation.id)]
        self._journal.write(
            {reservation.id: reservation for reservation in reservations if reservation.id not in self._reservations}
        )
        for reservation in reservations:
            self._open(reservation, now)

    def settle(self, calls: Mapping[str, Call | None]) -> None:
        calls = {reservation_id: call for reservation_id, call in calls.items() if reservation_id not in self._settled}
        self._journal.write(calls)
        for reservation_id, call in calls.items():
            self._close(reservation_id, call)

    def expire(self, now: float) -> None:
        lapsed = [reservation_id for reservation_id, (_, until) in self._reservations.items() if until <= now]
        self._journal.write(dict.fromkeys(lapsed))
        for reservation_id in lapsed:
            self._drop(reservation_id)

    @property
    def has_unsure(self) -> bool:
        return bool(self._unsure_ids)

    def settled_calls(self, *, only_unsure: bool) -> dict[str, Call]:
        return {id: self._settled[id].call for id in (self._unsure_ids if only_unsure else self._settled)}

    def apply(self, check: LedgerCheck) -> None:
        """Take the ledger's totals, and in the same step stop counting the settled calls that are in them."""
        oldest = datetime.now(UTC) - SETTLED_KEPT
        gone = check.found | {id for id in check.sought if self._settled[id].call.ended_at < oldest}
        self._journal.write(dict.fromkeys(gone))
        repriced = check.price_book is not self._check.price_book
        self._check = check
        for reservation_id in gone:
            self._count(self._settled.pop(reservation_id), -1)
        if check.zone != self.zone:
            self._move_to_zone(check.zone)
        moved: Iterable[str] = self._settled if repriced else (check.sought & self._unsure_ids) - gone
        for reservation_id in moved:
            settled = self._settled[reservation_id]
            self._count(settled, -1)
            settled.picos, settled.sure = self._cost(settled.call), settled.sure or reservation_id in check.sought
            self._count(settled, +1)
        self._unsure_ids -= check.sought

    def _move_to_zone(self, zone: ZoneInfo) -> None:
        self.zone, self._unsure, self._pending = zone, Counter(), Counter()
        for settled in self._settled.values():
            self._count(settled, +1)

    def _open(self, reservation: Reservation, now: float) -> None:
        self._drop(reservation.id)
        self._reservations[reservation.id] = reservation, now + self._lease_s
        _add(self._reserved, accounts_of(reservation.tenant, reservation.job), reservation.picos)

    def _drop(self, reservation_id: str) -> None:
        if reservation_id in self._reservations:
            reservation, _ = self._reservations.pop(reservation_id)
            _add(self._reserved, accounts_of(reservation.tenant, reservation.job), -reservation.picos)

    def _close(self, reservation_id: str, call: Call | None) -> None:
        self._drop(reservation_id)
        self._closed[reservation_id] = None
        if len(self._closed) > CLOSED_KEPT_MAX:
            self._closed.popitem(last=False)
        if call is not None:
            self._settled[reservation_id] = settled = _Settled(call, self._cost(call))
            self._unsure_ids.add(reservation_id)
            self._count(settled, +1)

    def _cost(self, call: Call) -> int:
        cost = self._check.price_book.cost_of(call)
        return to_picos(cost) if cost else 0

    def _count(self, settled: _Settled, sign: int) -> None:
        call = settled.call
        day = call.ended_at.astimezone(self.zone).date()
        periods = [period for account in accounts_of(call.tenant, call.job) for period in periods_of(account, day)]
        _add(self._pending if settled.sure else self._unsure, periods, sign * settled.picos)


def _add[Key](totals: Counter[Key], keys: Iterable[Key], amount: int) -> None:
    for key in keys:
        totals[key] += amount
        if not totals[key]:
            del totals[key]
