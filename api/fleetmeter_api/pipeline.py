"""Whether events are moving. It looks only at the ledger, Kafka and this machine's spool, never at a worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_transport.spool import spool_partitions
from fleetmeter_warehouse.ledger import Ledger, Snapshot

if TYPE_CHECKING:
    from fleetmeter_transport.kafka import Topic

# A log with events waiting is stuck once its reader has not moved for this long.
STUCK_AFTER_S = 60
LOOK_INTERVAL_S = 10
# However often the routes are asked, they look no more often than this.
FRESH_FOR_S = 0.25
# Within a scraper's patience, so that an outage shows in the metrics and does not hide them.
KAFKA_TIMEOUT_S = 5

Unit = Literal["bytes", "records"]


class _Reading(NamedTuple):
    log: str
    position: int
    waiting: int
    unit: Unit


@dataclass(frozen=True)
class Lag:
    log: str
    waiting: int
    unit: Unit
    stalled_s: float


@dataclass(frozen=True)
class Pipeline:
    snapshot: Snapshot
    lags: list[Lag]
    kafka_error: str | None

    @property
    def problem(self) -> str | None:
        """Why it is stuck, in words that need no key to be told."""
        if self.kafka_error:
            return "Kafka is unavailable."
        if (stalled_s := max((lag.stalled_s for lag in self.lags), default=0)) >= STUCK_AFTER_S:
            return f"Events are waiting, and have not moved for {stalled_s:.0f} s. Is a worker running?"
        return None

    @property
    def spool_bytes(self) -> int:
        return sum(lag.waiting for lag in self.lags if lag.unit == "bytes")

    @property
    def reject_count(self) -> int:
        return sum(file.rows for file in self.snapshot.files("reject"))


class PipelineWatch:
    def __init__(self, settings: Settings, ledger: Ledger, topic: Topic | None) -> None:
        self._settings = settings
        self._ledger = ledger
        self._topic = topic
        self._turn = asyncio.Lock()
        self._latest: tuple[Pipeline, float] | None = None
        # When each log was first seen with events waiting at its present position.
        self._stalled_since_s: dict[tuple[str, int], float] = {}

    async def look(self) -> Pipeline:
        async with self._turn:
            if self._latest is None or time.monotonic() - self._latest[1] >= FRESH_FOR_S:
                self._latest = await self._measure(), time.monotonic()
            return self._latest[0]

    async def keep_looking(self) -> None:
        """So that the first to ask learns how long a stall has lasted."""
        while True:
            # Whoever asks next gets the error.
            with contextlib.suppress(FleetmeterError, OSError):
                await self.look()
            await asyncio.sleep(LOOK_INTERVAL_S)

    async def _measure(self) -> Pipeline:
        snapshot = await asyncio.to_thread(self._ledger.snapshot)
        ends, kafka_error = await self._partition_ends()
        readings = await asyncio.to_thread(self._read_positions, snapshot, ends)
        now_s = time.monotonic()
        stalled = [(reading.log, reading.position) for reading in readings if reading.waiting]
        since_s = self._stalled_since_s = {place: self._stalled_since_s.get(place, now_s) for place in stalled}
        lags = [
            Lag(log, waiting, unit, now_s - since_s.get((log, position), now_s))
            for log, position, waiting, unit in readings
        ]
        return Pipeline(snapshot, lags, kafka_error)

    async def _partition_ends(self) -> tuple[list[int], str | None]:
        if self._topic is None:
            return [], None
        try:
            async with asyncio.timeout(KAFKA_TIMEOUT_S):
                return [span.stop for span in await self._topic.spans()], None
        except TimeoutError:
            return [], f"Kafka did not answer within {KAFKA_TIMEOUT_S} s."
        except FleetmeterError as error:
            return [], str(error)

    def _read_positions(self, snapshot: Snapshot, ends: list[int]) -> list[_Reading]:
        readings = []
        for partition in spool_partitions(self._settings.spool_dir):
            position = max(
                partition.resume_at(snapshot.position(partition.name) or 0, snapshot.checksum(partition.name)),
                partition.shipped,
            )
            # Half a record, left by a writer that was killed, waits for no reader.
            waiting = partition.bytes_after(position) if partition.peek(position, 1) else 0
            readings.append(_Reading(partition.name, position, waiting, "bytes"))
        for number, end in enumerate(ends):
            name = self._settings.kafka.log_name(number)
            position = snapshot.position(name) or 0
            # A position past the end means that the topic was recreated, and all of it waits.
            readings.append(_Reading(name, position, end - position if position <= end else end, "records"))
        return readings


@contextlib.asynccontextmanager
async def watching(settings: Settings, ledger: Ledger) -> AsyncIterator[PipelineWatch]:
    async with contextlib.AsyncExitStack() as stack:
        topic = None
        if settings.kafka.servers:
            from fleetmeter_transport.kafka import Topic

            topic = await stack.enter_async_context(Topic(settings.kafka))
        watch = PipelineWatch(settings, ledger, topic)
        stack.callback(asyncio.create_task(watch.keep_looking()).cancel)
        yield watch
