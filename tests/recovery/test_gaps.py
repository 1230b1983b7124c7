"""Calls that a spool wrote and the ledger lacks."""

import asyncio
import os
from contextlib import ExitStack
from datetime import timedelta

import pytest
from aiokafka import AIOKafkaProducer
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from fleetmeter.cli import main
from fleetmeter_core.events.finance import Closing
from fleetmeter_core.spool_counts import SpoolCount, joined
from fleetmeter_streams import maintenance
from fleetmeter_streams.verify import differences
from fleetmeter_transport.kafka import check_reachable
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from fleetmeter_transport.spool.layout import hold_lock
from fleetmeter_warehouse.reports.gaps import Gap, gaps_in, lost_calls
from tests.support.books import call, ndjson, utc
from tests.support.processes import wait_until
from tests.support.spools import store

START = utc("2026-12-31T23:30:00")
NEW_YEAR = utc("2027-01-01T00:00:00")


class Node:
    """A proxy's spool, with a clock that moves a second for each call."""

    def __init__(self, settings):
        self.now = START
        self.spool = SpoolWriter(settings.spool_dir, node="gpu-1", clock=lambda: self.now.timestamp())
        [self.partition] = spool_partitions(settings.spool_dir)

    def serve(self, calls):
        for _ in range(calls):
            self.now += timedelta(seconds=1)
            self.spool.append("gpu-1", ndjson(call()))

    def idle_until(self, time):
        self.now = time
        wait_until(lambda: self.partition.bytes_after(self.partition.shipped), "the report")

    def lose_what_was_not_shipped(self):
        """As when Kafka acknowledges records and then loses them from a partition's end."""
        self.partition.mark_shipped(self.partition.read(0, 2**20).end)

    def kill(self):
        self.spool._closing.set()
        self.spool._syncer.join()
        os.close(self.spool._fd)
        self.spool._locks.close()


def at(seconds):
    return START + timedelta(seconds=seconds)


@pytest.fixture(params=["embedded", "kafka"])
def way(request):
    """Settings, and a function that takes the spool's records to the ledger and returns its snapshot."""
    if request.param == "embedded":
        books = request.getfixturevalue("books")
        return books.settings, lambda: (store(books), books.snapshot())[1]
    site = request.getfixturevalue("kafka_site")
    return site.settings, lambda: (site.ship(), site.drain(), site.ledger.snapshot())[2]


def test_a_hole_and_a_missing_tail_are_shown_by_node_and_time(way):
    settings, deliver = way
    node = Node(settings)
    node.serve(10)
    assert lost_calls(deliver()) == []
    node.serve(5)
    node.lose_what_was_not_shipped()
    node.serve(3)
    deliver()
    node.serve(2)
    node.lose_what_was_not_shipped()
    node.spool.close()
    snapshot = deliver()
    assert lost_calls(snapshot) == [Gap("gpu-1", 5, at(10), at(16)), Gap("gpu-1", 2, at(18), at(20))]
    assert next(differences(snapshot)) == (
        "Node 'gpu-1' wrote 5 calls between 2026-12-31 23:30:10 and 2026-12-31 23:30:16 UTC that the ledger lacks."
    )
    assert list(differences(snapshot, since=at(21))) == []


def test_an_idle_node_reveals_its_missing_tail_and_vouches_for_the_month(books):
    node = Node(books.settings)
    node.serve(4)
    store(books)
    assert gaps_in(books.snapshot(), START, NEW_YEAR) == [Gap("gpu-1", None, at(4), None)]
    node.serve(3)
    node.lose_what_was_not_shipped()
    node.idle_until(NEW_YEAR)
    store(books)
    assert gaps_in(books.snapshot(), START, NEW_YEAR) == [Gap("gpu-1", 3, at(4), NEW_YEAR)]
    assert gaps_in(books.snapshot(), START - timedelta(days=1), START) == []
    node.spool.close()


def test_the_next_writer_closes_the_count_of_one_that_was_killed(books):
    node = Node(books.settings)
    node.serve(4)
    store(books)
    node.serve(2)
    node.lose_what_was_not_shipped()
    node.kill()
    SpoolWriter(books.settings.spool_dir).close()
    store(books)
    assert gaps_in(books.snapshot(), START, NEW_YEAR) == [Gap("gpu-1", 2, at(4), at(6))]


def test_verify_and_close_name_a_node_that_fell_silent_and_a_loss(books, cli):
    node = Node(books.settings)
    node.serve(4)
    store(books)
    assert "Node 'gpu-1' has not reported since 2026-12-31 23:30:04 UTC" in cli("verify")
    node.serve(1)
    node.lose_what_was_not_shipped()
    node.spool.close()
    store(books)
    assert cli.error("verify") == "Error: The books are wrong in 1 way."
    assert "wrote 1 call between" in CliRunner().invoke(main, ["close", "2026-12"]).output
    assert not books.snapshot().controls(Closing)
    assert cli.rows("sql 'SELECT node, calls FROM gaps'") == [{"node": "gpu-1", "calls": 1}]


def test_compaction_leaves_a_row_for_each_unbroken_range(books, monkeypatch):
    node = Node(books.settings)
    for turn in range(6):
        node.serve(2)
        node.lose_what_was_not_shipped() if turn == 3 else store(books)
    node.spool.close()
    store(books)
    monkeypatch.setattr(maintenance, "QUIET_MS", 0)
    assert maintenance.Maintenance(books.ledger).work()
    assert [file.rows for file in books.snapshot().files("spool_count")] == [2]
    assert gaps_in(books.snapshot(), START, NEW_YEAR) == [Gap("gpu-1", 2, at(6), at(9))]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 20), st.integers(0, 4))))
def test_joining_ranges_neither_adds_a_call_nor_drops_one(ranges):
    def calls(counts):
        return {(count.record_key, n) for count in counts for n in range(count.first_call, count.end_call)}

    counts = [SpoolCount("gpu-1", key, 0, first, first + length, 0, 0) for key, first, length in ranges]
    assert calls(joined(counts)) == calls(counts)


def test_aborted_transactions_are_not_counted(kafka_site):
    kafka = kafka_site.settings.kafka
    check_reachable(kafka)

    async def produce():
        async with AIOKafkaProducer(bootstrap_servers=kafka.servers, transactional_id=kafka.topic) as producer:
            for job in ("aborted", "committed", "aborted", "committed", "aborted"):
                await producer.begin_transaction()
                for _ in range(2):
                    await producer.send_and_wait(kafka.topic, ndjson(call(job=job)))
                await (producer.abort_transaction if job == "aborted" else producer.commit_transaction)()

    asyncio.run(produce())
    kafka_site.drain()
    assert kafka_site.column("SELECT job FROM calls") == ["committed"] * 4
    assert list(differences(kafka_site.ledger.snapshot())) == []


def test_a_shipper_of_the_earlier_release_gets_no_partition_whose_counts_it_would_drop(tmp_path):
    with SpoolWriter(tmp_path) as first, ExitStack() as earlier, pytest.raises(BlockingIOError):
        hold_lock(earlier, first.partition / "shipper.lock")
    with ExitStack() as earlier:
        hold_lock(earlier, first.partition / "shipper.lock")
        with SpoolWriter(tmp_path) as second:
            assert second.partition != first.partition
