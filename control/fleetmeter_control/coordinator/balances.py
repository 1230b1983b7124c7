"""What each budget has left. A call is counted in exactly one of four places, and moves down the list:

held     it is running, and counts at its worst case
unsure   its proxy has settled it, and nobody has looked yet whether the ledger has it too
pending  the last audit did not find it in the ledger
booked   it is in the ledger's totals of the last audit

The first two may overstate the spend, so they can make a call wait. Only the last two can refuse one.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from fleetmeter_control.coordinator.journal import Journal
from fleetmeter_core.budgets import Account, Line, accounts_of, line_of, lines_of
from fleetmeter_core.coordination import Hold
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.price_book import PriceBook, to_picos

# A settled call that has not reached the ledger by then was lost with its node's disk.
SETTLED_KEPT = timedelta(days=31)
CLOSED_KEPT_MAX = 65_536

Key = TypeVar("Key")


class Audit(NamedTuple):
    """What one snapshot of the ledger says."""

    accounts: Set[Account]
    booked: Mapping[Line, int]
    price_book: PriceBook
    # The settled calls that were looked for in it, and those that were found, by hold id.
    sought: Set[str]
    found: Set[str]


class Balance(NamedTuple):
    spent: int
    unsure: int
    held: int


@dataclass(slots=True)
class _Settled:
    call: Call
    picos: int
    sure: bool = False


class Balances:
    def __init__(self, journal: Journal, zone: ZoneInfo, lease_s: float, *, now: float) -> None:
        self.zone = zone
        self._journal, self._lease_s = journal, lease_s
        self._audit = Audit(frozenset(), {}, PriceBook(()), frozenset(), frozenset())
        self._holds: dict[str, tuple[Hold, float]] = {}
        self._settled: dict[str, _Settled] = {}
        self._unsure_ids: set[str] = set()
        # So that a renewal or a request that was overtaken by its settlement opens no hold.
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._held: Counter[Account] = Counter()
        self._unsure: Counter[Line] = Counter()
        self._pending: Counter[Line] = Counter()
        for hold_id, entry in journal.entries():
            if isinstance(entry, Hold):
                self._open(entry, now)
            else:
                self._close(hold_id, entry)

    def of(self, budget: Budget, today: date) -> Balance | None:
        """None until an audit has covered the budget's account."""
        account, line = Account(budget.tenant, budget.job), line_of(budget, today)
        if account not in self._audit.accounts:
            return None
        return Balance(self._audit.booked.get(line, 0) + self._pending[line], self._unsure[line], self._held[account])

    def is_closed(self, hold_id: str) -> bool:
        return hold_id in self._closed or hold_id in self._settled

    def hold(self, holds: Sequence[Hold], now: float) -> None:
        """Open or renew. A hold that lapsed while its proxy was cut off is opened again."""
        holds = [hold for hold in holds if not self.is_closed(hold.id)]
        self._journal.write({hold.id: hold for hold in holds if hold.id not in self._holds})
        for hold in holds:
            self._open(hold, now)

    def settle(self, calls: Mapping[str, Call | None]) -> None:
        calls = {hold_id: call for hold_id, call in calls.items() if hold_id not in self._settled}
        self._journal.write(calls)
        for hold_id, call in calls.items():
            self._close(hold_id, call)

    def expire(self, now: float) -> None:
        lapsed = [hold_id for hold_id, (_, until) in self._holds.items() if until <= now]
        self._journal.write(dict.fromkeys(lapsed))
        for hold_id in lapsed:
            self._drop(hold_id)

    @property
    def has_unsure(self) -> bool:
        return bool(self._unsure_ids)

    def settled_calls(self, *, only_unsure: bool) -> dict[str, Call]:
        return {id: self._settled[id].call for id in (self._unsure_ids if only_unsure else self._settled)}

    def apply(self, audit: Audit) -> None:
        """Take the ledger's totals, and in the same step stop counting the settled calls that are in them."""
        oldest = datetime.now(UTC) - SETTLED_KEPT
        gone = audit.found | {id for id in audit.sought if self._settled[id].call.ended_at < oldest}
        self._journal.write(dict.fromkeys(gone))
        repriced = audit.price_book is not self._audit.price_book
        self._audit = audit
        for hold_id in gone:
            self._count(self._settled.pop(hold_id), -1)
        moved: Iterable[str] = self._settled if repriced else (audit.sought & self._unsure_ids) - gone
        for hold_id in moved:
            settled = self._settled[hold_id]
            self._count(settled, -1)
            settled.picos, settled.sure = self._cost(settled.call), settled.sure or hold_id in audit.sought
            self._count(settled, +1)
        self._unsure_ids -= audit.sought

    def _open(self, hold: Hold, now: float) -> None:
        self._drop(hold.id)
        self._holds[hold.id] = hold, now + self._lease_s
        _add(self._held, accounts_of(hold.tenant, hold.job), hold.picos)

    def _drop(self, hold_id: str) -> None:
        if hold_id in self._holds:
            hold, _ = self._holds.pop(hold_id)
            _add(self._held, accounts_of(hold.tenant, hold.job), -hold.picos)

    def _close(self, hold_id: str, call: Call | None) -> None:
        self._drop(hold_id)
        self._closed[hold_id] = None
        if len(self._closed) > CLOSED_KEPT_MAX:
            self._closed.popitem(last=False)
        if call is not None:
            self._settled[hold_id] = settled = _Settled(call, self._cost(call))
            self._unsure_ids.add(hold_id)
            self._count(settled, +1)

    def _cost(self, call: Call) -> int:
        cost = self._audit.price_book.cost_of(call)
        return to_picos(cost) if cost else 0

    def _count(self, settled: _Settled, sign: int) -> None:
        call = settled.call
        day = call.ended_at.astimezone(self.zone).date()
        lines = [line for account in accounts_of(call.tenant, call.job) for line in lines_of(account, day)]
        _add(self._pending if settled.sure else self._unsure, lines, sign * settled.picos)


def _add(totals: Counter[Key], keys: Iterable[Key], amount: int) -> None:
    for key in keys:
        totals[key] += amount
        if not totals[key]:
            del totals[key]
