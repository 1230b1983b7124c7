"""Topics that are set up, changed or hurt in the ways that Kafka allows."""

import asyncio
import contextlib
import gc
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiokafka import AIOKafkaProducer, errors
from aiokafka.admin import NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.producer.sender import SendProduceReqHandler
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from fleetmeter_core.records import Record
from fleetmeter_streams.kafka import app, intake
from fleetmeter_streams.kafka.fetched import Fetched
from fleetmeter_streams.kafka.losses import RecordsLost, losses_ahead
from fleetmeter_streams.step import Step
from fleetmeter_transport.kafka import KafkaUnavailable, Topic, check_reachable
from fleetmeter_transport.kafka.topic import topic_configs
from fleetmeter_transport.spool import spool_bytes
from tests.support.books import call, ndjson
from tests.support.processes import wait_until
from tests.support.sites import Site, kafka_section


@pytest.fixture
def site(tmp_path, kafka_broker):
    return Site(tmp_path, kafka=kafka_section(kafka_broker, partitions=1))


def create_topic(site, partitions=1, **configs):
    name = site.settings.kafka.topic
    site.administer(lambda admin: admin.create_topics([NewTopic(name, partitions, 1, topic_configs=configs)]))
    wait_until(lambda: name in site.administer(lambda admin: admin.list_topics()), "the topic")


def append(site, partition, *calls):
    async def send(topic):
        await topic.partition_count()
        await topic.append(partition, [Record("gpu-1", ndjson(one)) for one in calls])

    site.on_topic(send)


@pytest.mark.parametrize(("replicas", "copies", "flushed"), [(1, "1", True), (2, "1", True), (3, "2", False)])
def test_an_acknowledged_record_has_two_copies_or_is_on_disk(replicas, copies, flushed):
    configs = topic_configs(replicas)
    assert (configs["min.insync.replicas"], configs.get("flush.messages") == "1") == (copies, flushed)


def test_the_broker_takes_the_settings_of_a_new_topic(site):
    check_reachable(site.settings.kafka)
    wanted = ConfigResource(ConfigResourceType.TOPIC, site.settings.kafka.topic)
    [reply] = site.administer(lambda admin: admin.describe_configs([wanted]))
    [(*_, entries)] = reply.resources
    assert topic_configs(1).items() <= {(name, value) for name, value, *_ in entries}


def test_nothing_is_entrusted_to_a_compacted_topic(site, caplog):
    create_topic(site, **{"cleanup.policy": "compact,delete"})
    site.spool(call())
    site.ship()
    assert "Set its cleanup.policy to delete" in caplog.text
    assert spool_bytes(site.settings.spool_dir) > 0


def test_a_batch_that_was_given_up_leaves_no_producer_resending_it(site, monkeypatch, caplog):
    async def too_few_replicas(handler, node_id):
        """As aiokafka takes a broker's NOT_ENOUGH_REPLICAS, which a single broker never answers."""
        await asyncio.sleep(0.01)
        for batch in handler._batches.values():
            assert handler._can_retry(errors.NotEnoughReplicasError(), batch)
            handler._sender._message_accumulator.reenqueue(batch)

    async def give_up():
        async with Topic(site.settings.kafka) as topic:
            await topic.partition_count()
            await topic.append(0, [Record("gpu-1", b"warm")])
            monkeypatch.setattr(SendProduceReqHandler, "do", too_few_replicas)
            monkeypatch.setattr("fleetmeter_transport.kafka.topic.PATIENCE_S", 0.2)
            with pytest.raises(KafkaUnavailable):
                await topic.append(0, [Record("gpu-1", b"refused")])
        async with asyncio.timeout(20):
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)

    asyncio.run(give_up())
    gc.collect()
    assert caplog.messages == []


def test_each_of_kafkas_codecs_is_read(site):
    kafka, codecs = site.settings.kafka, [None, "gzip", "snappy", "lz4", "zstd"]
    check_reachable(kafka)

    async def produce(codec):
        async with AIOKafkaProducer(bootstrap_servers=kafka.servers, compression_type=codec) as producer:
            await producer.send_and_wait(kafka.topic, ndjson(call(padding=" " * 1000)))

    for codec in codecs:
        asyncio.run(produce(codec))
    site.drain()
    assert site.call_count() == len(codecs)


def test_a_partition_that_is_added_is_read_and_missed_once_it_is_gone(site, monkeypatch):
    monkeypatch.setattr("fleetmeter_streams.kafka.faust_driver.NEW_PARTITION_NOTICED_MS", 200)
    kafka, stop = site.settings.kafka, threading.Event()
    append(site, 0, call())
    with ThreadPoolExecutor() as threads:
        worker = threads.submit(app.run_on_kafka, Step(site.settings), kafka, stop)
        try:
            wait_until(site.call_count, "the first call")
            site.administer(lambda admin: admin.create_partitions({kafka.topic: NewPartitions(2)}))
            wait_until(lambda: site.on_topic(Topic.partition_count) == 2, "the new partition")
            append(site, 1, call())
            wait_until(lambda: site.call_count() == 2, "the call in the new partition")
        finally:
            stop.set()
        worker.result()

    site.delete_topic()
    assert [loss.partition(":")[0] for loss in losses_ahead(site.ledger, kafka)] == list(map(kafka.log_name, (0, 1)))


def fetched(message):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, 0, 2**20)
    builder.append(0, message.timestamp, None, message.value, [])
    return Fetched(0, message.offset, deque([DefaultRecordBatch(message.offset.to_bytes(8) + builder.build()[8:])]))


async def test_a_log_written_anew_while_records_wait_is_not_read_from_the_middle(site, monkeypatch):
    """As after an unclean election: the consumer goes on at its offset, in a log with other records before it."""
    monkeypatch.setattr(intake, "_STALE_AFTER_S", 0)
    kafka = site.settings.kafka
    async with Topic(kafka) as topic:
        with contextlib.closing(intake.Intake(Step(site.settings), topic, kafka, accept_loss=False)) as worker:
            await asyncio.to_thread(append, site, 0, call())
            await worker.add(fetched(await topic.record_at(0, 0)))

            await asyncio.to_thread(site.delete_topic)
            await asyncio.to_thread(append, site, 0, call(), call())
            await worker.add(fetched(await topic.record_at(0, 1)))
            with pytest.raises(RecordsLost, match="recreated or cut short"):
                await worker.check_positions([0])
