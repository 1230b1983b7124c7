import asyncio
import base64
import errno
import random

import msgspec
import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.admin import NewTopic

from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.prices import Price
from fleetmeter_core.records import CONTROL_KEY, RECORD_BYTES_MAX, Record
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.step import Sender
from fleetmeter_transport.kafka import check_reachable
from fleetmeter_transport.kafka.failures import explain
from fleetmeter_transport.shipper import shipping
from fleetmeter_transport.spool import SpoolPartition, SpoolWriter, spool_bytes
from tests.support.books import call, ndjson, timing, utc
from tests.support.processes import free_port, wait_until


def messages(site):
    """Each key and value in the topic."""
    count = sum(map(len, site.on_topic(lambda topic: topic.spans())))

    async def read():
        kafka = site.settings.kafka
        async with AIOKafkaConsumer(
            kafka.topic, bootstrap_servers=kafka.servers, auto_offset_reset="earliest"
        ) as reader:
            return [await reader.getone() for _ in range(count)]

    return [(message.key.decode(), message.value) for message in asyncio.run(read())]


def noise(size_bytes):
    """Text that hardly compresses."""
    return base64.b64encode(random.Random(size_bytes).randbytes(size_bytes * 3 // 4)).decode()


def limit_messages(site, size_bytes):
    topic = NewTopic(site.settings.kafka.topic, 1, 1, topic_configs={"max.message.bytes": str(size_bytes)})
    site.administer(lambda admin: admin.create_topics([topic]))


def test_each_record_is_sent_once_under_its_key_however_many_shippers_run(kafka_site):
    site, calls = kafka_site, [call(node=f"gpu-{number % 5}") for number in range(3000)]
    with shipping(site.settings), shipping(site.settings):
        site.spool(*calls[:1500])
        wait_until(lambda: spool_bytes(site.settings.spool_dir) == 0, "the shipping")
        site.spool(*calls[1500:])

    expected = [(one["node"], ndjson(one)) for one in calls]
    assert sorted(messages(site), key=lambda message: message[0]) == sorted(expected, key=lambda message: message[0])


def test_a_new_topic_takes_the_largest_record_whole(kafka_site):
    largest = call(padding=noise(RECORD_BYTES_MAX - 1000))
    kafka_site.spool(largest)
    kafka_site.ship()
    assert messages(kafka_site)[0] == ("gpu-1", ndjson(largest))


def test_records_larger_than_the_broker_allows_are_divided_between_calls(kafka_site):
    site = kafka_site
    limit_messages(site, 100_000)
    calls = [call(input_tokens=number, padding=noise(4000 + number)) for number in range(100)]
    bloated = call(input_tokens=7, padding=noise(300_000))
    with SpoolWriter(site.settings.spool_dir) as spool:
        # Each timing is far from its call.
        spool.append("gpu-1", ndjson(*calls, *(timing(one, queued_ms=one["input_tokens"]) for one in calls)))
        spool.append("gpu-1", ndjson(bloated, timing(bloated, queued_ms=7), noise(200_000).encode()))
        spool.append(
            noise(200_000), ndjson(call(input_tokens=0, id="last"), {"type": "timing", "id": "last", "queued_ms": 0})
        )
    site.ship()
    site.drain()

    assert site.column("SELECT count(*) FILTER (queued_ms = input_tokens), count(*) AS all FROM calls") == [102, 102]
    [reason] = site.column("SELECT reason FROM rejects")
    assert "200001 bytes that did not fit Kafka's max.message.bytes" in reason


def test_a_topic_that_refuses_ordinary_records_costs_none_of_them(kafka_site, caplog):
    limit_messages(kafka_site, 100)
    kafka_site.spool(call(padding=noise(500)))
    kafka_site.ship()
    assert "raise its max.message.bytes" in caplog.text
    assert spool_bytes(kafka_site.settings.spool_dir) > 500


def test_shipping_frees_a_disk_that_is_too_full_to_note_its_progress(kafka_site, monkeypatch, caplog):
    def no_room(partition, position):
        raise OSError(errno.ENOSPC, "No space left on device")

    kafka_site.spool(call())
    kafka_site.ship()
    monkeypatch.setattr(SpoolPartition, "mark_shipped", no_room)
    for _ in range(2):
        kafka_site.spool(call())
    kafka_site.ship()
    assert len(messages(kafka_site)) == 3
    assert len(list(kafka_site.settings.spool_dir.glob("*/*.ndjson"))) == 1
    kafka_site.ship()
    assert "Events may be lost" not in caplog.text


def test_progress_is_noted_once_the_disk_has_room_again(kafka_site, monkeypatch):
    def no_room_once(partition, position):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SpoolPartition, "mark_shipped", no_room_once)
    kafka_site.spool(call())
    with shipping(kafka_site.settings):
        wait_until(lambda: not spool_bytes(kafka_site.settings.spool_dir), "the note")


def test_an_outage_is_named_once_and_the_spool_keeps_everything(site, caplog, monkeypatch):
    attempts = []
    monkeypatch.setattr("fleetmeter_transport.shipper.partitions.RETRY_INTERVAL_S", 0.01)
    monkeypatch.setattr("fleetmeter_transport.kafka.topic.explain", spy(explain, attempts))
    broker = f"127.0.0.1:{free_port()}"
    site.configure(kafka={"servers": broker})
    site.spool(call())
    size_bytes = spool_bytes(site.settings.spool_dir)
    with shipping(site.settings):
        wait_until(lambda: len(attempts) > 5, "several attempts")

    assert caplog.messages == [
        f"Cannot reach Kafka at {broker}: connection refused. The shipper keeps trying, and loses nothing.",
        f"{size_bytes} bytes of events stay in {site.settings.spool_dir} until the next start.",
    ]


def spy(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        pytest.param({"password_env": "WRONG_PASSWORD"}, "refused user 'fleetmeter'", id="wrong password"),
        pytest.param({"password_env": "UNSET_PASSWORD"}, r"Set \$UNSET_PASSWORD", id="no password"),
        pytest.param({"ca_file": None}, "certificate is not trusted", id="unknown authority"),
        pytest.param({"ca_file": "missing.pem"}, "missing.pem: No such file", id="missing file"),
        pytest.param({"sasl_mechanism": "PLAIN"}, "does not take PLAIN logins", id="wrong mechanism"),
        pytest.param({"ca_file": None, "username": None}, "check `tls` and `username`", id="no TLS"),
        pytest.param({"username": None}, "`username`", id="no login"),
    ],
)
def test_each_way_to_be_refused_has_its_own_message(kafka_broker, monkeypatch, changes, cause):
    monkeypatch.setenv("FLEETMETER_KAFKA_PASSWORD", kafka_broker.password)
    monkeypatch.setenv("WRONG_PASSWORD", "wrong-password")
    right = {"servers": kafka_broker.secure_address, "ca_file": str(kafka_broker.ca_file), "username": "fleetmeter"}
    with pytest.raises(FleetmeterError, match=cause) as refusal:
        check_reachable(KafkaSettings(topic=kafka_broker.new_topic_name(), **right | changes))
    assert "-password" not in str(refusal.value)


def test_a_command_stores_at_once_and_publishes_all_but_its_rejects(kafka_site):
    site, good = kafka_site, call()
    price = Price(provider="local", model="smol", valid_from=utc("2026-01-01"))
    with LedgerWriter(site.settings, "test") as writer:
        writer.store_records([Record("gpu-1", ndjson(b"not JSON", good))], Sender.named("usage.ndjson"))
        writer.store_records([Record("gpu-1", ndjson(good))], Sender.named("again.ndjson"))
        [price] = writer.store_changes([price]).controls
        with pytest.raises(FleetmeterError, match="other contents"):
            writer.store_changes(
                [msgspec.structs.replace(price, id="new"), msgspec.structs.replace(price, model="other")]
            )
    assert site.call_count() == 1
    assert sorted(messages(site)) == [(CONTROL_KEY, ndjson(price)), ("gpu-1", ndjson(good))]

    site.drain()
    assert site.call_count() == 1
    assert site.ledger.snapshot().controls(Price) == [price]
    assert site.column("SELECT origin FROM rejects") == ["usage.ndjson, line 1"]
