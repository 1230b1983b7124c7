"""Workers on a real Kafka."""

import asyncio
import shutil
import signal
import time

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_streams.kafka import intake
from fleetmeter_streams.kafka.faust_driver import _ConsumerThread
from fleetmeter_streams.kafka.losses import RecordsLost, losses_ahead
from fleetmeter_streams.step import GAP_REASON, Step
from tests.support.books import call, ndjson
from tests.support.processes import free_port
from tests.support.sites import Site, kafka_section


def calls(count, node=None):
    return [call(node=node or f"gpu-{number}") for number in range(count)]


def members(site, group):
    """The ids of a group's members, and none during a rebalance."""
    try:
        [reply] = site.administer(lambda admin: admin.describe_consumer_groups([group]))
    except (
        errors.GroupCoordinatorNotAvailableError,
        errors.GroupLoadInProgressError,
        errors.NotCoordinatorForGroupError,
    ):
        return []
    [(_, _, state, _, _, joined, *_)] = reply.groups
    return [member[0] for member in joined] if state == "Stable" else []


@pytest.fixture
def one_partition(tmp_path, kafka_broker):
    return Site(tmp_path, kafka=kafka_section(kafka_broker, partitions=1))


def test_workers_share_the_partitions_as_they_join_and_leave(tmp_path, kafka_broker):
    group = kafka_broker.new_topic_name()
    site = Site(tmp_path, kafka=kafka_section(kafka_broker, partitions=4, group=group))

    def flow(worker, member_count):
        """Traffic arrives both during the rebalance and after it."""
        goal = site.call_count() + 80
        site.publish(*calls(40))
        worker.wait_until(lambda: len(members(site, group)) == member_count, f"{member_count} members")
        site.publish(*calls(40))
        worker.wait_until(lambda: site.call_count() >= goal, f"{goal} calls")

    with site.start("worker") as first:
        flow(first, 1)
        with site.start("worker") as second:
            flow(second, 2)
            assert first.stop() == 0
            flow(second, 1)
            assert second.stop() == 0

    assert site.column("SELECT count(*), count(DISTINCT id) AS ids FROM calls") == [240, 240]
    # Other people's lag tools see the same.
    offsets = site.administer(lambda admin: admin.list_consumer_group_offsets(group))
    assert sum(committed.offset for committed in offsets.values()) == 240


def test_tls_and_sasl_carry_events_both_ways(tmp_path, kafka_broker):
    secure = {
        "servers": kafka_broker.secure_address,
        "ca_file": str(kafka_broker.ca_file),
        "username": kafka_broker.username,
    }
    site = Site(
        tmp_path, env={"FLEETMETER_KAFKA_PASSWORD": kafka_broker.password}, kafka=kafka_section(kafka_broker, **secure)
    )
    site.spool(*calls(5))
    site.run("worker", "--drain")
    assert site.call_count() == 5


def test_a_user_who_began_embedded_moves_to_kafka_with_their_data(site, kafka_broker):
    stored, waiting, later = calls(10), calls(10), calls(10)
    site.spool(*stored)
    site.run_here("worker", "--drain")
    site.spool(*waiting)

    site.configure(kafka=kafka_section(kafka_broker))
    site.publish(*later, *stored)
    assert site.run("worker", "--drain").stderr == ""

    assert sorted(site.column("SELECT id FROM calls")) == sorted(one["id"] for one in stored + waiting + later)
    assert site.column("SELECT reason FROM rejects") == []
    site.run_here("verify")


def test_records_that_kafka_dropped_stop_the_worker_until_the_loss_is_accepted(one_partition):
    site = one_partition
    site.publish(*calls(2))
    site.drain()
    site.publish(*calls(5))
    partition = TopicPartition(site.settings.kafka.topic, 0)
    site.administer(lambda admin: admin.delete_records({partition: RecordsToDelete(before_offset=5)}))

    line = site.refusal("worker")
    assert "Kafka dropped offsets 2 to 4 before they were read" in line and "--accept-loss" in line
    assert site.call_count() == 2

    site.run_here("worker", "--accept-loss")
    assert site.call_count() == 4
    assert site.column("SELECT reason FROM rejects") == [
        f"{GAP_REASON}: Kafka dropped offsets 2 to 4 before they were read"
    ]
    assert losses_ahead(site.ledger, site.settings.kafka) == []


def test_a_recreated_topic_is_noticed_at_any_length(one_partition):
    site = one_partition
    old = calls(3, node="gpu-1")
    site.publish(*old)
    site.drain()
    site.delete_topic()

    # Shorter than the position, as long with the very same records, and longer.
    for more in (old[:2], old[2:], calls(2)):
        site.publish(*more)
        [loss] = losses_ahead(site.ledger, site.settings.kafka)
        assert "recreated" in loss
    with pytest.raises(RecordsLost, match="recreated"):
        site.drain()

    site.drain(accept_loss=True)
    assert site.call_count() == 5
    assert losses_ahead(site.ledger, site.settings.kafka) == []


def test_a_topic_recreated_behind_a_frozen_worker_is_not_read_from_the_middle(one_partition):
    site = one_partition
    site.publish(*calls(3))
    with site.start("worker") as worker:
        worker.wait_until(site.call_count)
        worker.send(signal.SIGSTOP)
        site.delete_topic()
        site.publish(*calls(10))
        worker.send(signal.SIGCONT)
        assert worker.wait() == 1
    assert "recreated" in worker.output.splitlines()[-1]
    assert site.call_count() == 3


def test_transactions_and_empty_messages_of_other_producers_hold_nothing_up(one_partition):
    site, kafka = one_partition, one_partition.settings.kafka
    site.publish(call())

    async def produce():
        async with AIOKafkaProducer(bootstrap_servers=kafka.servers, transactional_id=kafka.topic) as producer:
            for _ in range(2):
                async with producer.transaction():
                    await producer.send(kafka.topic, None, key=b"tombstone")
                    await producer.send(kafka.topic, ndjson(call()))

    asyncio.run(produce())
    site.drain()
    assert site.call_count() == 3
    assert site.column("SELECT reason FROM rejects") == []


def test_one_well_compressed_fetch_is_committed_in_bounded_batches(one_partition, monkeypatch):
    monkeypatch.setattr(intake, "BATCH_BYTES_MAX", 2**20)
    sizes = []

    class Measured(Step):
        def apply(self, chunks):
            sizes.append(sum(len(record) for chunk in chunks for record in chunk.records))
            return super().apply(chunks)

    site = one_partition
    site.publish(*(call(padding=" " * 10_000) for _ in range(500)))
    site.drain(Measured)
    assert site.call_count() == 500
    assert max(sizes) < 1.3 * 2**20 < sum(sizes) / 3


def test_a_commit_that_outlasts_the_session_keeps_the_worker_in_its_group(tmp_path, kafka_broker):
    group = kafka_broker.new_topic_name()
    site = Site(tmp_path, kafka=kafka_section(kafka_broker, group=group, session_timeout_s=2))
    members_around_commit = []

    class Slow(Step):
        def apply(self, chunks):
            members_around_commit.append(members(site, group))
            time.sleep(3)
            members_around_commit.append(members(site, group))
            return super().apply(chunks)

    site.publish(call())
    site.drain(Slow)
    before, after = members_around_commit
    assert len(before) == 1 and after == before


def test_a_restored_backup_catches_up_from_the_topic(kafka_site, tmp_path):
    site, ledger = kafka_site, kafka_site.data_dir / "ledger"
    backup = Site(
        tmp_path / "backup", kafka={"servers": site.settings.kafka.servers, "topic": site.settings.kafka.topic}
    )
    site.publish(*calls(5))
    site.drain()

    shutil.copytree(ledger / "_delta_log", backup.data_dir / "ledger" / "_delta_log")
    site.publish(*calls(5))
    site.drain()
    for folder in ledger.glob("kind=*"):
        shutil.copytree(folder, backup.data_dir / "ledger" / folder.name)

    assert backup.call_count() == 5
    backup.drain()
    assert sorted(backup.column("SELECT id FROM calls")) == sorted(site.column("SELECT id FROM calls"))
    assert backup.call_count() == 10


def test_a_commit_that_fails_inside_the_agent_ends_the_worker_and_loses_nothing(one_partition, monkeypatch):
    monkeypatch.setattr(intake, "BATCH_BYTES_MAX", 1)

    class FailsOnce(Step):
        def apply(self, chunks):
            self.apply = super().apply
            raise FleetmeterError("The disk is full.")

    one_partition.publish(*calls(3))
    with pytest.raises(FleetmeterError, match="disk is full"):
        one_partition.drain(FailsOnce)
    one_partition.drain()
    assert one_partition.call_count() == 3


def test_a_broker_that_goes_down_as_the_worker_joins_is_waited_for(one_partition, monkeypatch, caplog):
    create_consumer, closed_ports = _ConsumerThread._create_consumer, [free_port(), free_port()]

    def finds_no_broker_at_first(thread, loop):
        if closed_ports:
            thread.client = AIOKafkaConsumer(bootstrap_servers=f"127.0.0.1:{closed_ports.pop()}")
            return thread.client
        return create_consumer(thread, loop)

    monkeypatch.setattr(_ConsumerThread, "_create_consumer", finds_no_broker_at_first)
    one_partition.publish(*calls(3))
    one_partition.drain()
    assert one_partition.call_count() == 3
    assert not closed_ports
    assert caplog.messages == [
        "Cannot reach Kafka to join the group. The worker keeps trying, and loses nothing.",
        "The worker is working again.",
    ]
