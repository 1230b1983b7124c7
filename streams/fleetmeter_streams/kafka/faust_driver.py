"""Faust, set up to join the consumer group, survive rebalances and feed one agent with whole fetches.

Faust spends about 50 µs on a message and aiokafka 2 more, so the agent gets one event for each fetch of a partition,
still compressed. Reading starts from the ledger's positions, not from Kafka's committed offsets. Neither has a public
interface for that, so both are pinned, and tests/streams/test_private_names.py lists each private name that is used.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.consumer.fetcher import FetchResult
from faust.app import BootStrategy
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, ConsumerMessage
from mode.threads import WorkerThread

from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.kafka.fetched import Fetched
from fleetmeter_streams.kafka.intake import RETRY_INTERVAL_S, Intake
from fleetmeter_transport.kafka import KafkaUnavailable, Outage, security_options

NEW_PARTITION_NOTICED_MS = 30_000
# With the length of the agent's queue, these bound the compressed records that wait for it.
_FETCH_BYTES_MAX = 16 * 2**20
_PARTITION_FETCH_BYTES_MAX = 4 * 2**20
# Re-pricing a long history holds up fetching, and must not cost the worker its place in the group.
_FETCH_PAUSE_MAX_MS = 86_400_000
_FETCH_WAIT_MS = 1000
_PREFETCH_PATIENCE_S = 5
_OFFSET_COMMIT_TIMEOUT_S = 5


class _ConsumeOnly(BootStrategy):
    enable_kafka_producer = False
    enable_sensors = False
    enable_web = False


class App(faust.App):
    """An app that only consumes, and whose events are `Fetched`."""

    BootStrategy = _ConsumeOnly

    def __init__(self, group: str, kafka: KafkaSettings, intake: Intake, **options: Any) -> None:
        self.intake = intake
        self.kafka = kafka
        self.thread: _ConsumerThread | None = None
        self._partitions: set[int] | None = None
        super().__init__(
            group,
            broker=[f"kafka://{server}" for server in kafka.server_list],
            TableManager=_NoTables,
            # Faust gets no acknowledgements, so it never has offsets to commit.
            broker_commit_interval=86_400,
            **options,
        )
        self.transport = _Transport(self.conf.broker_consumer, self)
        self.on_partitions_assigned.connect(self._note_assignment)

    def fetches(self) -> faust.TopicT:
        # Without acknowledgements: the ledger knows what was stored.
        return self.topic(self.kafka.topic, schema=_Undecoded(), acks=False)

    def assigned(self) -> set[int] | None:
        """This worker's partitions, or None while the group is sharing them out."""
        return None if self.rebalancing else self._partitions

    async def raise_if_broken(self) -> None:
        """Faust stays alive and idle after a crash, and after an error that no retry will mend."""
        if self.crash_reason:
            raise self.crash_reason
        group = self.thread and self.thread.client and self.thread.client._coordinator
        if group and group._pending_exception:
            raise group._pending_exception

    async def tell_kafka(self, positions: Mapping[int, int]) -> None:
        """Commit offsets, if Kafka will take them. Only other people's lag tools read them."""
        offsets = {TopicPartition(self.kafka.topic, partition): position for partition, position in positions.items()}
        if self.thread:
            await self.thread.call_thread(self.thread.try_commit, offsets)

    async def on_first_start(self) -> None:
        """Faust would make folders for its tables here, and there are none."""

    async def _note_assignment(self, app: object, /, *details: Any, **options: Any) -> None:
        self._partitions = {assigned.partition for assigned in details[0]}


class _NoTables(TableManager):
    async def sleep(self, *arguments: Any, **options: Any) -> None:
        """The base class gives tables a second to register at each start, and there are none."""


class _Undecoded(faust.Schema[None, Fetched]):
    def loads_key(self, app: Any, message: Any, **options: Any) -> Any:
        return None

    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


class _WholeFetches(dict[TopicPartition, Any]):
    """Takes the place of aiokafka's buffer of fetches, and makes each yield one `Fetched` instead of its records."""

    def __setitem__(self, partition: TopicPartition, result: Any) -> None:
        if isinstance(result, FetchResult):
            result._partition_records._records_iterator = self._whole(partition, result._partition_records)
        super().__setitem__(partition, result)

    @staticmethod
    def _whole(partition: TopicPartition, fetch: Any) -> Iterator[Fetched]:
        batches = deque(iter(fetch._records.next_batch, None))
        start, fetch.next_fetch_offset = fetch.next_fetch_offset, batches[-1].next_offset
        aborted = set(_aborted_batches(batches, fetch._aborted_transactions))
        yield Fetched(partition.partition, start, batches, aborted)


def _aborted_batches(batches: Iterable[Any], transactions: Iterable[tuple[int, int]]) -> Iterator[int]:
    """Kafka names each aborted transaction by its producer and first offset. It ends at that producer's next marker."""
    ahead = deque(sorted(transactions, key=itemgetter(1)))
    aborting = set()
    for batch in batches:
        while ahead and ahead[0][1] <= batch.base_offset:
            aborting.add(ahead.popleft()[0])
        if aborting and batch.is_transactional and batch.producer_id in aborting:
            yield batch.base_offset
            if batch.is_control_batch:
                aborting.remove(batch.producer_id)


class _Abandonable(WorkerThread):
    """A consumer's thread that does not keep the process alive while it tries to say goodbye to a dead broker."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.daemon = True

    def stop(self) -> None:
        """The base class blocks the event loop here until the thread has ended."""


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    Worker = _Abandonable
    app: App
    client: Any = None

    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> Any:
        """Faust's settings reach only some of aiokafka's options."""
        kafka = self.app.kafka
        session_ms = round(kafka.session_timeout_s * 1000)
        self.client = AIOKafkaConsumer(
            bootstrap_servers=kafka.server_list,
            client_id="fleetmeter",
            group_id=self.app.conf.id,
            enable_auto_commit=False,
            isolation_level="read_committed",
            # A position out of range must raise, not skip.
            auto_offset_reset="none",
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=session_ms // 5,
            rebalance_timeout_ms=session_ms + 10_000,
            request_timeout_ms=session_ms + 30_000,
            max_poll_interval_ms=_FETCH_PAUSE_MAX_MS,
            metadata_max_age_ms=NEW_PARTITION_NOTICED_MS,
            fetch_max_bytes=_FETCH_BYTES_MAX,
            max_partition_fetch_bytes=_PARTITION_FETCH_BYTES_MAX,
            fetch_max_wait_ms=_FETCH_WAIT_MS,
            # It would wake five times a second with nothing to do.
            consumer_timeout_ms=RETRY_INTERVAL_S * 1000,
            **security_options(kafka),
        )
        return self.client

    async def on_start(self) -> None:
        outage = Outage("worker")
        while True:
            with outage.watching():
                await self._connect()
                break
            await asyncio.sleep(RETRY_INTERVAL_S)
        outage.ended()
        fetcher = self.client._fetcher
        fetcher._records = _WholeFetches()
        # During a commit it would soon give up on the busy partitions, and sit in a long poll of the idle ones.
        fetcher._prefetch_backoff = _PREFETCH_PATIENCE_S

    async def _connect(self) -> None:
        """aiokafka waits out an outage only once it has connected. Before that, it would crash this thread."""
        try:
            await super().on_start()
        except errors.KafkaError as error:
            await self.client.stop()
            raise KafkaUnavailable("Cannot reach Kafka to join the group.") from error

    async def on_thread_stop(self) -> None:
        # aiokafka lets the cancellation of its own fetch escape if the broker is down.
        with contextlib.suppress(asyncio.CancelledError, errors.KafkaError):
            await super().on_thread_stop()

    async def try_commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        # aiokafka cancels a request whose connection closes, and lets that escape.
        with contextlib.suppress(errors.KafkaError, TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(self.client.commit(offsets), _OFFSET_COMMIT_TIMEOUT_S)

    def on_crash(self, msg: str, *fmt: Any, **kwargs: Any) -> None:
        """Faust would print a traceback here. `raise_if_broken` reports the reason."""


class _Consumer(driver.Consumer):
    app: App

    def _new_consumer_thread(self) -> _ConsumerThread:
        self.app.thread = _ConsumerThread(self, loop=self.loop, beacon=self.beacon)
        return self.app.thread

    async def seek_to_committed(self) -> Mapping[TP, int]:
        # Faust allows this little time, and the ledger may be busy, so the next fetch does the seeking.
        self.app.intake.rewind_wanted = True
        return {}

    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        intake = self.app.intake
        try:
            if intake.rewind_wanted:
                intake.rewind_wanted = False
                if not await self._rewind():
                    intake.rewind_wanted = True
                    await self.sleep(RETRY_INTERVAL_S)
                    return {}
            return await super()._getmany(active_partitions, timeout)
        except errors.OffsetOutOfRangeError, errors.NoOffsetForPartitionError, errors.IllegalStateError:
            # The rewind tells a loss from a stale position or a rebalance.
            intake.rewind_wanted = True
            return {}

    async def _rewind(self) -> bool:
        assignment = self.assignment()
        positions = await self.app.intake.check_positions({assigned.partition for assigned in assignment})
        if positions is not None:
            await self.seek_wait({assigned: positions[assigned.partition] for assigned in assignment})
        return positions is not None

    def _to_message(self, tp: TP, record: Fetched) -> ConsumerMessage:
        # Faust would drop a message that lies before the last one, and so undo a rewind.
        self._read_offset.pop(tp, None)
        value: Any = record
        message = ConsumerMessage(tp.topic, tp.partition, record.start, 0, 0, None, None, value, None, tp=tp)
        message.generation_id = self.app.consumer_generation_id
        return message

    def on_buffer_full(self, tp: TP) -> None:
        """The agent's queue already holds fetching back. Pausing a partition on top costs a second each time."""

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust's own watch for slow agents looks at acknowledgements. /healthz looks at the ledger."""


class _Transport(driver.Transport):
    Consumer = _Consumer
