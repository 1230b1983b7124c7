import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

from aiokafka import errors
from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest, OffsetResetStrategy
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record import MemoryRecords

from fleetmeter_core.kafka.connections import REQUEST_TIMEOUT_S, Connections, KafkaUnavailable
from fleetmeter_core.records import RECORD_BYTES_MAX
from fleetmeter_core.settings.kafka import KafkaSettings

REPLICAS_MAX = 3
# A new topic or a new leader takes a moment to settle.
_SETTLING_ATTEMPTS = 40
_SETTLING_PAUSE_S = 0.1
_ALL_REPLICAS = -1
_NOT_A_REPLICA = -1
_READ_UNCOMMITTED = 0

Answer = TypeVar("Answer")


class TooLarge(Exception):
    """The broker takes no batch of this size."""


class OutOfRange(Exception):
    """The offset is before a partition's start or past its end."""


class Topic:
    """The events' topic, which is created whenever it is found missing. For one task at a time.

    Every method raises KafkaUnavailable with the cause if it cannot do its job now.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self.name = settings.topic
        self._settings = settings
        self._connections = Connections(settings)
        # The address of each partition's leader. Empty until asked for, and again after any failure.
        self._leaders: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connections.close()

    async def partition_count(self) -> int:
        async def count() -> int:
            return len(self._leaders)

        return await self._settled(count)

    async def spans(self) -> list[range]:
        """The offsets that each partition holds now."""

        async def ask() -> list[range]:
            starts = await self._offsets(OffsetResetStrategy.EARLIEST)
            return list(map(range, starts, await self._offsets(OffsetResetStrategy.LATEST)))

        # Partitions may have been added.
        self._leaders = []
        return await self._settled(ask)

    async def batch_at(self, partition: int, offset: int) -> Any:
        """The record batch that holds `offset`, or the next one, or None at the partition's end."""
        # A broker always sends the first batch whole, so one byte asks for just that.
        request = FetchRequest(0, 0, 1, _READ_UNCOMMITTED, [(self.name, [(partition, offset, 1)])])
        batches = MemoryRecords((await self._settled(lambda: self._ask_leader(partition, request)))[-1])
        return batches.next_batch() if batches.has_next() else None

    async def append(self, partition: int, batch: bytes) -> None:
        """Return once every replica in sync holds the batch. After a failure it may be there all the same."""
        timeout_ms = REQUEST_TIMEOUT_S * 500
        request = ProduceRequest(None, _ALL_REPLICAS, timeout_ms, [(self.name, [(partition, batch)])])
        await self._settled(lambda: self._ask_leader(partition, request))

    async def _settled(self, ask: Callable[[], Awaitable[Answer]]) -> Answer:
        attempts_left = _SETTLING_ATTEMPTS
        while True:
            try:
                self._leaders = self._leaders or await self._find_leaders()
                return await ask()
            except KafkaUnavailable:
                self._leaders = []
                raise
            except errors.BrokerResponseError as error:
                self._leaders = []
                attempts_left -= 1
                if not (attempts_left and error.invalid_metadata):
                    detail = f" ({error.args[0]})" if error.args else ""
                    raise KafkaUnavailable(f"Kafka answers {error.message} for topic {self.name}{detail}.") from error
            await asyncio.sleep(_SETTLING_PAUSE_S)

    async def _ask_leader(self, partition: int, request: Any) -> Any:
        if partition >= len(self._leaders):
            raise KafkaUnavailable(f"Topic {self.name} has no partition {partition} any more.")
        reply = await self._connections.ask(self._leaders[partition], request)
        [(_, [answer])] = reply.topics
        _check(answer[1])
        return answer

    async def _offsets(self, which: int) -> list[int]:
        offsets = {}
        for leader in set(self._leaders):
            led = [(partition, which) for partition, address in enumerate(self._leaders) if address == leader]
            request = OffsetRequest(_NOT_A_REPLICA, _READ_UNCOMMITTED, [(self.name, led)])
            [(_, answers)] = (await self._connections.ask(leader, request)).topics
            for partition, code, _, offset, *_ in answers:
                _check(code)
                offsets[partition] = offset
        return [offsets[partition] for partition in range(len(self._leaders))]

    async def _find_leaders(self) -> list[str]:
        metadata = await self._ask_any_server(MetadataRequest([self.name], allow_auto_topic_creation=False))
        addresses = {node: f"{host}:{port}" for node, host, port, *_ in metadata.brokers}
        [(code, _, _, partitions)] = metadata.topics
        if code == errors.UnknownTopicOrPartitionError.errno and metadata.controller_id in addresses:
            await self._create(addresses[metadata.controller_id], replicas=min(len(addresses), REPLICAS_MAX))
        _check(code)
        leaders = {partition: addresses.get(leader) for _, partition, leader, *_ in partitions}
        if not leaders or None in leaders.values():
            raise errors.LeaderNotAvailableError
        return [str(leaders[partition]) for partition in sorted(leaders)]

    async def _ask_any_server(self, request: Any) -> Any:
        *others, last = self._settings.server_list
        for server in others:
            with contextlib.suppress(KafkaUnavailable):
                return await self._connections.ask(server, request)
        return await self._connections.ask(last, request)

    async def _create(self, controller: str, *, replicas: int) -> None:
        configs = {
            # Compaction would keep only each node's last record.
            "cleanup.policy": "delete",
            "max.message.bytes": str(RECORD_BYTES_MAX + 2**20),
            "min.insync.replicas": str(max(replicas - 1, 1)),
        }
        topic = (self.name, self._settings.partitions, replicas, [], list(configs.items()))
        reply = await self._connections.ask(controller, CreateTopicsRequest([topic], REQUEST_TIMEOUT_S * 500, False))
        [(_, code, detail, *_)] = reply.topic_errors
        if code not in (errors.NoError.errno, errors.TopicAlreadyExistsError.errno):
            raise errors.for_code(code)(f"while creating it: {detail}")


def check_reachable(settings: KafkaSettings) -> None:
    """Raise KafkaUnavailable unless the topic can be used."""

    async def check() -> None:
        with Topic(settings) as topic:
            await topic.spans()

    asyncio.run(check())


def _check(code: int) -> None:
    kind = errors.for_code(code)
    if kind in (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError):
        raise TooLarge
    if kind is errors.OffsetOutOfRangeError:
        raise OutOfRange
    if kind is not errors.NoError:
        raise kind
