"""The lease and the journal on real storage, with a fake clock, and with processes frozen between any two steps."""

import random
import threading
from datetime import UTC, datetime

import pytest

from fleetmeter_control import lease
from fleetmeter_control.coordinator import journal
from fleetmeter_control.coordinator.journal import OpenReservation, ReservationJournal, read_journal
from fleetmeter_control.lease import Lease
from fleetmeter_core.coordination import LEASE_S, Reservation
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger.storage import LocalStorage
from fleetmeter_warehouse.shared_state import SharedState


@pytest.fixture
def state(tmp_path):
    return SharedState(LocalStorage(tmp_path))


class SteppedApi(threading.Thread):
    """Takes and renews the lease for ever, but makes each use of the storage only when it is told to."""

    def __init__(self, name, state, pauses):
        super().__init__()
        self.lease = Lease(self, name, "", lambda holder: False)
        self._state, self._pauses = state, pauses
        self._go, self._ending = threading.Semaphore(0), False
        self.start()
        pauses.acquire()

    def __getattr__(self, method):
        self._pauses.release()
        self._go.acquire()
        return getattr(self._state, method)

    def run(self):
        while not self._ending:
            self.lease.renew(in_force=0) if self.lease.term else self.lease.try_to_take()
        self._pauses.release()

    def step(self):
        self._go.release()
        self._pauses.acquire()

    def end(self):
        self._ending = True
        self._go.release(100)
        self.join()


@pytest.mark.parametrize("seed", range(3))
def test_two_never_hold_the_lease_at_once(state, monkeypatch, seed):
    chance, now_s, holders = random.Random(seed), 0.0, []
    monkeypatch.setattr(lease, "steady_s", lambda: now_s)
    apis = [SteppedApi(name, state, threading.Semaphore(0)) for name in "abc"]
    try:
        for _ in range(600):
            api = chance.choice(apis)
            now_s += chance.choice([0, 0, 0, 0.3, LEASE_S])
            for _ in range(chance.randint(1, 4)):
                api.step()
                holding = [each for each in apis if each.lease.is_held]
                assert len(holding) <= 1
                holders += holding
    finally:
        for api in apis:
            api.end()
    assert set(holders) == set(apis)


def test_a_successor_waits_out_a_renewal_that_came_as_it_took_over(state, monkeypatch):
    now_s = 0.0
    monkeypatch.setattr(lease, "steady_s", lambda: now_s)
    holder = Lease(state, "holder", "", lambda holder: False)
    holder.try_to_take()
    successor = Lease(state, "successor", "", lambda holder: False)
    successor.try_to_take()
    now_s, create = LEASE_S, state.create
    monkeypatch.setattr(state, "create", lambda *file: holder.renew(in_force=0) or create(*file))
    successor.try_to_take()
    assert (holder.is_held, successor.is_held, successor.term) == (True, False, 2)
    now_s += LEASE_S
    for each in (holder, successor):
        each.renew(in_force=0)
    assert (holder.is_held, successor.is_held) == (False, True)


@pytest.mark.parametrize("can_append", [True, False], ids=["disk", "S3"])
def test_the_saved_journal_is_whole_and_short_through_failures_and_takeovers(state, monkeypatch, can_append):
    monkeypatch.setattr(journal, "OUTDATED_LINES_MAX", 20)
    state.can_append, chance, write = can_append, random.Random(1), state.write

    def fail(name, content):
        raise FleetmeterError("The storage is down.")

    writer = deposed = None
    for term in range(1, 6):
        writer, deposed = ReservationJournal(read_journal(state), state, term), writer
        writer.saver()()
        for step in range(60):
            name = str(chance.randrange(10))
            entry = OpenReservation(Reservation(id=name, tenant="acme", picos=step), "proxy", datetime.now(UTC))
            writer.write({name: chance.choice([entry, None])})
            if deposed:
                deposed.write({"stale": entry})
                (deposed.saver() or bool)()
            state.write = fail if (fails := step % 23 == 7) else write
            try:
                (writer.saver() or bool)()
            except FleetmeterError:
                assert fails
            else:
                assert read_journal(state) == writer.entries
            state.write = write
    assert len(state.names("journal")) <= 2 * (journal.SEGMENTS_MAX + 1)
