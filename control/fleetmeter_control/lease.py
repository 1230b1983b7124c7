"""Which API is the coordinator: the one that holds the newest term of the lease.

A term is a file in the shared state, and only one process can create it. Its holder rewrites it to renew it. Nobody
takes a lock, so a frozen process blocks no other, and nobody compares clocks.

The holder writes a renewal and then looks for a later term. A successor creates its term and then reads the earlier one
again. So at least one of them sees the other, and they never both act.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from fleetmeter_core.clock import LARGE_OFFSET_S, fleet_clock, steady_s
from fleetmeter_core.coordination import LEASE_S
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.shared_state import SharedState

RENEW_INTERVAL_S = 1.5
# The holder stops this much sooner, in case its clock runs slower than its successor's.
_MARGIN_S = 0.1
_DOUBTFUL_S = 60
_FOLDER = "lease"


class Renewal(msgspec.Struct, kw_only=True, frozen=True):
    holder: str = ""
    # Where other APIs reach the holder.
    url: str = ""
    count: int = 0
    # The fleet's time, which decides nothing about the lease.
    at_s: float = 0
    released: bool = False
    # The version of the ledger whose keys, budgets and rules every live proxy follows.
    in_force: int = -1


class Term(NamedTuple):
    number: int
    renewal: Renewal


def newest_term(state: SharedState) -> Term:
    if not (names := state.names(_FOLDER)):
        return Term(0, Renewal(released=True))
    return _read(state, int(names[-1].removeprefix(f"{_FOLDER}/")))


class LeaseClock:
    """Keeps a worker on the fleet's time, which each renewal tells to within a few seconds."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._seen: tuple[Renewal, float] | None = None

    def learn_if_in_doubt(self) -> None:
        """Before the first batch. A renewal that looks old may be so, and only the next one can tell."""
        self.look()
        if not self._seen or abs(time.time() - (last := self._seen[0]).at_s) < _DOUBTFUL_S:
            return
        if time.time() < last.at_s:
            # Even with no coordinator now, it cannot be earlier than that.
            fleet_clock.learn(last.at_s)
        give_up_at_s = steady_s() + 2 * RENEW_INTERVAL_S
        while not (last.released or self.look()) and steady_s() < give_up_at_s:
            time.sleep(0.1)

    def look(self) -> bool:
        """Say whether there was a renewal since the last look."""
        with contextlib.suppress(FleetmeterError):
            asked_at_s, renewal = steady_s(), newest_term(self._state).renewal
            before, self._seen = self._seen, (renewal, asked_at_s)
            if before and renewal.at_s and renewal.at_s != before[0].at_s:
                fleet_clock.learn(renewal.at_s, round_trip_s=steady_s() - before[1] + LARGE_OFFSET_S)
                return True
        return False


class Lease:
    """One API's side. Its methods block, and one thread at a time calls them."""

    def __init__(self, state: SharedState, holder: str, url: str, has_ended: Callable[[str], bool]) -> None:
        # The term that this process has taken, until it finds that it has lost it.
        self.term: int | None = None
        self._state, self._has_ended = state, has_ended
        self._own = Renewal(holder=holder, url=url)
        self._valid_from_s = self._valid_until_s = 0.0
        self._seen: Term | None = None
        self._seen_at_s = 0.0
        self._saw_change = False

    @property
    def is_held(self) -> bool:
        return self.term is not None and self._valid_from_s <= steady_s() < self._valid_until_s

    @property
    def other_holder(self) -> Renewal | None:
        """Only one that was seen to renew, since a copy of a ledger also names the holder of the original."""
        if self.term is None and self._seen and self._saw_change and steady_s() - self._seen_at_s < LEASE_S:
            return None if self._seen.renewal.released else self._seen.renewal
        return None

    def try_to_take(self) -> None:
        asked_at_s, last = steady_s(), newest_term(self._state)
        if last != self._seen:
            self._seen, self._seen_at_s, self._saw_change = last, steady_s(), self._seen is not None
        is_over = last.renewal.released or self._has_ended(last.renewal.holder)
        if not (is_over or asked_at_s - self._seen_at_s >= LEASE_S):
            return
        if not self._state.create(_name(last.number + 1), msgspec.json.encode(self._own)):
            return
        was_renewed = not is_over and _read(self._state, last.number) != last
        self._valid_from_s, self._valid_until_s = steady_s() + LEASE_S * was_renewed, 0
        self.term = last.number + 1
        self.renew(in_force=-1)
        for name in self._state.names(_FOLDER):
            if name < _name(last.number):
                self._state.delete(name)

    def renew(self, *, in_force: int) -> None:
        began_at_s = steady_s()
        if (term := self.term) and self._rewrite(term, in_force=in_force) and self._is_newest(term):
            self._valid_until_s = began_at_s + LEASE_S - _MARGIN_S
        else:
            # The newer term that the next look finds is news, so its holder is taken to be alive.
            self.term = None

    def release(self) -> None:
        term, self.term = self.term, None
        # Before that time the last holder may still act, and a successor must not be told otherwise.
        if term and steady_s() >= self._valid_from_s:
            self._rewrite(term, released=True)

    def _rewrite(self, term: int, **changes: object) -> bool:
        # A restore may have replaced the folder, and another process may have started the terms anew.
        if _read(self._state, term).renewal.holder != self._own.holder:
            return False
        self._own = msgspec.structs.replace(self._own, count=self._own.count + 1, at_s=fleet_clock.seconds())
        self._state.write(_name(term), msgspec.json.encode(msgspec.structs.replace(self._own, **changes)))
        return True

    def _is_newest(self, term: int) -> bool:
        return self._state.names(_FOLDER)[-1:] == [_name(term)]


def _read(state: SharedState, number: int) -> Term:
    return Term(number, state.load(_name(number), Renewal) or Renewal())


def _name(number: int) -> str:
    return f"{_FOLDER}/{number:010d}"
