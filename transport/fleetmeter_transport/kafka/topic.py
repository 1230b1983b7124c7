import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any, Self

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from fleetmeter_core.records import RECORD_BYTES_MAX, Record
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_core.spool_counts import SpoolCount
from fleetmeter_transport.kafka.failures import KafkaUnavailable, explain
from fleetmeter_transport.kafka.security import security_options

# On a batch's last message: which of their spools' calls the batch holds. Kafka keeps or loses a batch whole.
COUNTS_HEADER = "fleetmeter-counts"
REPLICAS_MAX = 3
# aiokafka retries a dead broker in silence, for minutes or for ever.
PATIENCE_S = 10
# A batch gets longer by its size, so that a slow link still carries the largest.
_SLOWEST_BYTES_PER_S = 100_000
_CLOSE_TIMEOUT_S = 1
_SETTLING_PAUSE_S = 0.1
_CENTURY_MS = 36_500 * 86_400_000


class BatchTooLarge(Exception):
    """The broker takes no batch of this size."""


class Topic:
    """The events' topic, which is created whenever it is found missing. For one task at a time.

    Every method raises KafkaUnavailable, with the cause, if it cannot do its job now. The next call connects anew.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self.name = settings.topic
        self._settings = settings
        self._options = {"bootstrap_servers": settings.server_list, "client_id": "fleetmeter"}
        self._options |= security_options(settings)
        self._clients: dict[type, Any] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._partition_count = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._disconnect()
        if self._closing:
            await asyncio.wait(self._closing, timeout=_CLOSE_TIMEOUT_S)

    async def partition_count(self) -> int:
        """As last seen."""
        if not self._partition_count:
            async with self._attempt():
                await self._find_or_create()
        return self._partition_count

    async def spans(self) -> list[range]:
        """The offsets that each partition holds now."""
        async with self._attempt():
            await self._find_or_create()
            consumer = await self._consumer()
            partitions = [TopicPartition(self.name, number) for number in range(self._partition_count)]
            starts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
            return [range(starts[partition], ends[partition]) for partition in partitions]

    async def record_at(self, partition: int, offset: int) -> Any:
        """The message at an offset within the partition's span, or None if it has been deleted."""
        async with self._attempt():
            consumer = await self._consumer()
            consumer.assign([assigned := TopicPartition(self.name, partition)])
            try:
                consumer.seek(assigned, offset)
                message = await consumer.getone()
            except errors.OffsetOutOfRangeError:
                return None
            finally:
                consumer.unsubscribe()
            return message if message.offset == offset else None

    async def longest_retention(self) -> timedelta | None:
        """How long a record may stay, or None if for good. Kafka deletes a segment when its last record is old."""
        async with self._attempt():
            await self._find_or_create()
            configs = await self._configs(await self._client(AIOKafkaAdminClient), "retention.ms", "segment.ms")
        if len(configs) < 2:
            raise KafkaUnavailable(f"This user may not read the settings of topic {self.name}.")
        milliseconds = [int(value) for value in configs.values()]
        return timedelta(milliseconds=sum(milliseconds)) if all(0 <= ms < _CENTURY_MS for ms in milliseconds) else None

    async def append(self, partition: int, records: Sequence[Record], counts: Sequence[SpoolCount] = ()) -> None:
        """Return once every replica in sync holds the records. After a failure they may arrive all the same."""
        async with self._attempt(PATIENCE_S + sum(len(record.lines) for record in records) / _SLOWEST_BYTES_PER_S):
            producer = await self._producer()
            batch = producer.create_batch()
            for number, (key, lines) in enumerate(records, start=1):
                headers = [(COUNTS_HEADER, msgspec.json.encode(counts))] if counts and number == len(records) else []
                # Stamped with now, never with the event's time: retention goes by the stamp.
                batch.append(key=key.encode(), value=lines, timestamp=None, headers=headers)
            try:
                await (await producer.send_batch(batch, self.name, partition=partition))
            except (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError) as error:
                raise BatchTooLarge from error

    @contextlib.asynccontextmanager
    async def _attempt(self, timeout_s: float = PATIENCE_S) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except BaseException as error:
            # After any failure, a refused batch included, an idempotent producer is out of sequence.
            self._disconnect()
            if isinstance(error, errors.KafkaError | OSError):
                raise KafkaUnavailable(await explain(self._settings, error)) from error
            raise

    async def _find_or_create(self) -> None:
        admin = await self._client(AIOKafkaAdminClient)
        # Asking for the topic by name would let some brokers create it with their own defaults.
        if not self._partition_count:
            if self.name in await admin.list_topics():
                await self._refuse_compaction(admin)
            else:
                await self._create(admin)
        while True:
            [described] = await admin.describe_topics([self.name])
            if described["partitions"]:
                self._partition_count = len(described["partitions"])
                return
            failure = errors.for_code(described["error_code"])
            if failure is errors.UnknownTopicOrPartitionError:
                await self._create(admin)
            elif not failure.retriable:
                raise failure
            await asyncio.sleep(_SETTLING_PAUSE_S)

    async def _refuse_compaction(self, admin: Any) -> None:
        """A user who may not read the topic's settings gets none. The worker then tells from the gaps in offsets."""
        if "compact" in (await self._configs(admin, "cleanup.policy")).get("cleanup.policy", ""):
            raise KafkaUnavailable(
                f"Topic {self.name} is compacted, so Kafka would keep only each node's last record. "
                "Set its cleanup.policy to delete."
            )

    async def _configs(self, admin: Any, *names: str) -> dict[str, str]:
        wanted = ConfigResource(ConfigResourceType.TOPIC, self.name, dict.fromkeys(names))
        [reply] = await admin.describe_configs([wanted])
        return {name: value for *_, entries in reply.resources for name, value, *_ in entries}

    async def _create(self, admin: Any) -> None:
        replicas = min(len((await admin.describe_cluster())["brokers"]), REPLICAS_MAX)
        topic = NewTopic(self.name, self._settings.partitions, replicas, topic_configs=topic_configs(replicas))
        [(_, code, detail, *_)] = (await admin.create_topics([topic])).topic_errors
        if code not in (errors.NoError.errno, errors.TopicAlreadyExistsError.errno):
            raise errors.for_code(code)(f"it does not exist, and cannot be created: {detail}")

    async def _consumer(self) -> Any:
        # A broker always sends the first batch whole, so one byte asks for just that.
        options = {"max_partition_fetch_bytes": 1, "fetch_max_wait_ms": 10}
        return await self._client(AIOKafkaConsumer, auto_offset_reset="none", enable_auto_commit=False, **options)

    async def _producer(self) -> Any:
        # The caller sizes the batches, and `append` times them.
        unlimited = {"max_batch_size": 2**30, "request_timeout_ms": 300_000}
        return await self._client(AIOKafkaProducer, enable_idempotence=True, compression_type="zstd", **unlimited)

    async def _client(self, kind: type, **options: object) -> Any:
        if kind not in self._clients:
            self._clients[kind] = kind(**self._options, **options)
            await self._clients[kind].start()
        return self._clients[kind]

    def _disconnect(self) -> None:
        """In the background, since a client waits for the answers to what it has sent."""
        self._partition_count = 0
        while self._clients:
            closing = asyncio.create_task(_close(self._clients.popitem()[1]))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)


def topic_configs(replicas: int) -> dict[str, str]:
    """What keeps an acknowledged record, whatever the cluster's defaults. The spool is deleted on that strength."""
    copies_min = max(replicas - 1, 1)
    configs = {
        # Compaction would keep only each node's last record.
        "cleanup.policy": "delete",
        "max.message.bytes": str(RECORD_BYTES_MAX + 2**20),
        # Retention goes by the stamp, and a node's clock may be wrong.
        "message.timestamp.type": "LogAppendTime",
        "min.insync.replicas": str(copies_min),
        # A replica that fell behind would lead without the records that it missed.
        "unclean.leader.election.enable": "false",
    }
    # Kafka acknowledges from memory, and counts on a second copy to survive a power cut.
    return configs | {"flush.messages": "1"} if copies_min == 1 else configs


def check_reachable(settings: KafkaSettings) -> None:
    """Raise KafkaUnavailable unless the topic can be used."""

    async def check() -> None:
        async with Topic(settings) as topic:
            await topic.spans()

    asyncio.run(check())


def longest_retention(settings: KafkaSettings) -> timedelta | None:
    async def ask() -> timedelta | None:
        async with Topic(settings) as topic:
            return await topic.longest_retention()

    return asyncio.run(ask())


async def _close(client: Any) -> None:
    with contextlib.suppress(errors.KafkaError, OSError):
        if isinstance(client, AIOKafkaProducer):
            await _abandon(client)
        else:
            await (client.close() if isinstance(client, AIOKafkaAdminClient) else client.stop())


async def _abandon(producer: Any) -> None:
    """As its `stop`, without waiting for delivery, for which aiokafka has no public way.

    An idempotent producer resends for ever. While a partition is down, each attempt would leave one behind, with its
    sockets and its copy of the batch.
    """
    producer._closed = True
    await producer._sender.close()
    await producer.client.close()
