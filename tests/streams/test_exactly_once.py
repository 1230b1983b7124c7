import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetmeter_core.records import Chunk
from fleetmeter_streams.embedded import drain
from fleetmeter_streams.step import StalePosition
from fleetmeter_streams.verify import differences
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from fleetmeter_warehouse.ledger import Ledger
from tests.support.books import Books, call, ndjson, price, timing


def chunk(start, *events):
    return Chunk("log", start, start + 1, [ndjson(*events)], [start])


def just_before_commit(books, interlude):
    """Let another writer in between this one's checks and its commit."""

    def commit(base, change):
        del books.ledger.commit
        interlude()
        books.ledger.commit(base, change)

    books.ledger.commit = commit


def test_a_resent_event_counts_once_however_late_and_after_compaction_and_a_restart(books, tmp_path, monkeypatch):
    old = call(ended_at="2019-03-01T10:00:00.000999Z", input_tokens=5)
    throttle = {**call(), "type": "throttle", "status": 503}
    events = (old, timing(old, queued_ms=3), throttle, price(id="p"))
    assert books.store(*events, old).stored == 3
    monkeypatch.setattr("fleetmeter_streams.maintenance.QUIET_MS", 0)
    books.step.settle()
    version = books.snapshot().version

    again = Books(tmp_path).store(*events)
    assert (again.stored, again.repeated_lines.tolist(), again.rejects) == (0, [0, 2, 3], [])
    assert books.snapshot().version == version
    assert books.rows("SELECT count(*), sum(input_tokens), sum(queued_ms) FROM calls") == [(1, 5, 3)]


def test_identity_is_node_id_and_end_kept_apart(books):
    events = [call(node="a-b", id="c"), call(node="a", id="b-c"), call(node="a", id="c")]
    books.store(*events)
    later = {**events[2], "ended_at": "2026-12-01T10:00:00.000001Z"}
    same_instant = {**events[2], "ended_at": "2026-12-01T11:00:00+01:00"}
    result = books.store(later, same_instant)
    assert (result.stored, result.repeated, books.value("SELECT count(*) FROM calls")) == (1, 1, 4)


@pytest.mark.parametrize("together", [True, False])
def test_a_repeat_with_other_contents_keeps_the_first_and_is_reported(books, together):
    first = call(output_tokens=50)
    second = {**first, "output_tokens": 70}
    for events in [(first, second)] if together else [(first,), (second,)]:
        books.store(*events)
    assert books.rows("SELECT output_tokens FROM calls") == [(50,)]
    [(reason, _, fields)] = books.rejects()
    assert "output_tokens=50, but this copy has 70" in reason
    assert fields["id"] == first["id"]


def test_a_control_event_cannot_be_changed_under_its_id(books):
    books.store(price(id="p", per_second=1))
    assert "other contents" in books.store(price(id="p", per_second=2)).rejects[0].reason
    assert books.value("SELECT per_second FROM prices") == 1


def test_late_calls_land_in_their_own_minute_and_day(books):
    for at in ("2026-12-02T00:00:00Z", "2026-12-01T23:59:59.999999Z", "2026-12-02T00:00:59Z"):
        event = call(ended_at=at)
        books.store(event, timing(event, decode_tps=40))
    minutes = "SELECT strftime(minute, '%d %H:%M'), calls, decode_tps_sum, queued_ms_count FROM node_speed ORDER BY 1"
    assert books.rows(minutes) == [("01 23:59", 1, 40, 0), ("02 00:00", 2, 80, 0)]
    assert [file.day.day for file in books.snapshot().files("call")] == [1, 2, 2]


def test_a_worker_that_was_overtaken_is_fenced(books, tmp_path):
    books.step.apply([chunk(0, call())])
    just_before_commit(books, lambda: Books(tmp_path).step.apply([chunk(1, call(id="theirs"))]))
    with pytest.raises(StalePosition):
        books.step.apply([chunk(1, call(id="ours"), b"rubbish")])
    assert (books.snapshot().position("log"), books.value("SELECT count(*) FROM calls"), books.rejects()) == (2, 2, [])


def test_a_position_cannot_jump(books):
    books.step.apply([chunk(0, call())])
    with pytest.raises(StalePosition):
        books.step.apply([chunk(1, call()), chunk(3, call())])


def test_a_call_that_another_writer_stores_meanwhile_counts_once(books, tmp_path):
    shared = call()
    just_before_commit(books, lambda: Books(tmp_path).store(shared))
    result = books.store(shared, call())
    assert (result.stored, result.repeated, books.value("SELECT sum(calls) FROM node_speed")) == (1, 1, 2)


@pytest.mark.parametrize("order", [1, -1], ids=["a price overtakes a call", "a call overtakes a price"])
def test_a_call_and_a_price_that_race_give_the_same_books(books, tmp_path, order):
    slow, quick = [call(output_tokens=10**6), price(per_million_output=7)][::order]
    just_before_commit(books, lambda: Books(tmp_path).store(quick))
    books.store(slow)
    assert books.value("SELECT cost FROM calls") == 7


def test_a_voided_import_is_gone_also_if_it_arrives_late_and_can_be_imported_again(books):
    event = call(import_id="first")
    books.store(event, call())
    assert books.store({"type": "void", "import_id": "first"}).voided_calls == 1
    assert books.store(event).stored == 0
    assert books.store({**event, "import_id": "second", "tenant": "right"}).stored == 1
    assert books.rows("SELECT tenant FROM calls ORDER BY 1") == [("acme",), ("right",)]


def test_a_failed_commit_loses_nothing_from_the_spool(books, monkeypatch):
    spool = books.settings.spool_dir
    for _ in range(3):
        with SpoolWriter(spool) as writer:
            writer.append("gpu-1", ndjson(call()))

    def fail(*arguments):
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr(Ledger, "commit", fail)
        drain(books.step, lambda: spool_partitions(spool))
    assert len(list(spool.glob("*/*.ndjson"))) == 3
    drain(books.step, lambda: spool_partitions(spool))
    assert (books.value("SELECT count(*) FROM calls"), len(list(spool.glob("*/*.ndjson")))) == (3, 1)


def test_writers_that_race_with_overlapping_batches_a_price_and_compaction_reach_the_plain_sum(tmp_path, monkeypatch):
    monkeypatch.setattr("fleetmeter_streams.maintenance.LOOSE_FILES_MAX", 2)
    events = [call(output_tokens=n, ended_at=f"2026-12-0{1 + n % 2}T10:00:{n % 60:02}Z") for n in range(100)]
    events.append(price(id="p", per_million_output=10**6))

    def write(seed):
        books = Books(tmp_path)
        shuffled = random.Random(seed).sample(events, len(events))
        for start in range(0, len(shuffled), 21):
            books.store(*shuffled[start : start + 21])
            books.step.tend()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    books = Books(tmp_path)
    assert books.rows("SELECT count(*), sum(output_tokens), sum(cost) FROM calls") == [(100, 4950, 4950)]
    assert list(differences(books.snapshot())) == []
