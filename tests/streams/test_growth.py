"""Commits, changes and heartbeats take no more work as the ledger or the fleet grows. It is counted, not timed."""

import contextlib
import sys
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from unittest import mock

import pytest

from fleetmeter_control.coordinator.fleet import Fleet
from fleetmeter_control.coordinator.peers import Addresses
from fleetmeter_control.policy import policy_in
from fleetmeter_core.coordination import Demand, Heartbeat, NodeLoad, Peer
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_streams import gpu_split, maintenance
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.gpu.stored import Split
from fleetmeter_warehouse.ledger import Change, Ledger
from fleetmeter_warehouse.ledger.files import FileStore
from tests.support.books import Books, call, mint_key


@contextlib.contextmanager
def counted_calls():
    """Each call of a function and each step of a generator, by name."""
    calls = Counter()

    def note(frame, event, function):
        if event in ("call", "c_call"):
            calls[frame.f_code.co_qualname if event == "call" else function.__qualname__] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def add_past_days(books, days):
    """Today's files, listed again for each earlier day. No commit may open them, since they do not exist."""
    today = [file for file in books.snapshot().all_files() if file.kind != "control"]
    past = [
        replace(
            file,
            day=file.day - timedelta(days=back),
            name=file.name.replace("-", f"-{back}", 1),
            first_us=file.first_us - back * DAY_US,
            last_us=file.last_us - back * DAY_US,
        )
        for back in range(1, days + 1)
        for file in today
    ]
    books.ledger.commit(books.snapshot(), Change(past))


@pytest.mark.catalog
def test_a_commit_is_the_same_work_after_five_years(tmp_path, monkeypatch):
    def work_of_a_round(days):
        books, now = Books(tmp_path / str(days)), datetime.now(UTC)
        books.store(call(ended_at=now))
        with monkeypatch.context() as quiet:
            quiet.setattr(maintenance, "QUIET_MS", 0)
            books.step.settle()
        add_past_days(books, days)
        reader = Ledger(books.settings)
        for later_us in (1_000, 2_000):
            with counted_calls() as calls:
                books.store(call(ended_at=now + timedelta(microseconds=later_us)))
                books.step._maintenance.work()
                policy_in(reader.snapshot())
        return calls

    new, old = work_of_a_round(1), work_of_a_round(5 * 365)
    for counted in ("Storage.read", "FileStore.open", "FileStore.write_file"):
        assert old[counted] == new[counted]
    assert 0 < old["Storage.read"] <= 2
    # One more call for each day would be 1,825.
    assert old.total() - new.total() < 300


def test_a_worker_splits_each_day_once_and_an_early_one_again_if_a_call_comes_late(books):
    def ran(midnight):
        times = {"sent_at": midnight - timedelta(minutes=1), "ended_at": midnight + timedelta(minutes=1)}
        return call(locality="local", input_tokens=1, output_tokens=1, **times)

    today, keeper = datetime.combine(datetime.now(UTC), time(), UTC), gpu_split.SplitKeeper(books.ledger)
    books.store({"type": "node_cost", "node": "gpu-1", "per_gpu_hour": 1, "valid_from": "2020-01-01T00:00:00Z"})
    for late in ([1, 2, 3, 4], [4]):
        books.store(*(ran(today - timedelta(days=back)) for back in late))
        with mock.patch.object(gpu_split, "REFRESH_INTERVAL_MS", 0):
            assert [keeper.work() for _ in range(3)][::2] == [True, False]
        assert Split(books.snapshot()).is_stored
    with counted_calls() as calls:
        assert not keeper.work()
    assert calls["_refresh_of"] <= 2


def test_a_change_reads_no_earlier_change_again(books, monkeypatch):
    for _ in range(3):
        books.store(mint_key("admin")[0])
    reader, opened, real_open = Ledger(books.settings), [], FileStore.open
    policy_in(reader.snapshot())
    earlier = books.snapshot().files("control")
    monkeypatch.setattr(FileStore, "open", lambda store, file: opened.append(file) or real_open(store, file))
    books.store(mint_key("admin")[0])
    assert len(policy_in(reader.snapshot()).holders_by_digest) == 4
    assert set(opened) == set(books.snapshot().files("control")) - set(earlier)


def test_a_heartbeat_is_the_same_work_in_a_large_fleet_and_no_cap_is_passed():
    def work_of_a_heartbeat(proxies):
        fleet, replies = Fleet(AimdSettings(), now=0), {}

        def beat(number, now, **fields):
            name, last = f"gpu-{number}", replies.get(number)
            heartbeat = Heartbeat(
                proxy=name,
                policy_version="",
                peers_version=last.peers_version if last else "",
                loads={name: NodeLoad(8, 1, 0)},
                demands={"cloud": Demand(0, 5, last.shares["cloud"].calls_max if last else 0)},
                **fields,
            )
            replies[number] = fleet.answer(heartbeat, Addresses(f"10.0.{number // 250}.{number % 250}", "api"), now)

        for number in range(proxies):
            beat(number, 0, introduction=Peer(id=f"gpu-{number}", url="http://0.0.0.0:1", token="t", deployments=[]))
        for number in range(proxies):
            beat(number, 10)
        assert (len(replies[0].peers), sum(replies[0].free_slots.values())) == (proxies - 1, 7 * (proxies - 1))
        with counted_calls() as calls:
            for number in range(proxies):
                beat(number, 11)
        assert 0 < sum(reply.shares["cloud"].calls_max for reply in replies.values()) <= AimdSettings().start
        return calls.total() / proxies

    assert work_of_a_heartbeat(400) < 1.2 * work_of_a_heartbeat(40)
