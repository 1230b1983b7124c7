"""Whether each partition still goes on from where the ledger left it."""

import asyncio
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.records import NO_CHECKSUM, Chunk
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.kafka.fetched import checksum_of
from fleetmeter_transport.kafka import Topic
from fleetmeter_warehouse.ledger import Ledger


class Place(NamedTuple):
    """Where the ledger left a partition: the next offset to read, and the checksum of the record before it."""

    position: int
    checksum: int


class Loss(NamedTuple):
    log: str
    reason: str
    position: int
    # The oldest offset that the partition still holds.
    resume_at: int


class RecordsLost(FleetmeterError):
    def __init__(self, log: str, reason: str) -> None:
        super().__init__(
            f"Events may be missing from {log}: {reason}. "
            "To note that in `rejects` and go on, run `fleetmeter worker --accept-loss` once."
        )


class LossDetector:
    def __init__(self, ledger: Ledger, topic: Topic, settings: KafkaSettings) -> None:
        self._ledger = ledger
        self._topic = topic
        self._settings = settings
        # Delta cannot list its positions, so the ledger keeps one more: the number after the last partition it read.
        self._reach_log = f"kafka/{settings.topic}#partitions"
        self._reach = 0

    async def places(self, partitions: Collection[int]) -> dict[int, Place]:
        def read() -> dict[int, Place]:
            snapshot = self._ledger.snapshot()
            names = {partition: self._settings.log_name(partition) for partition in partitions}
            return {
                partition: Place(snapshot.position(name) or 0, snapshot.checksum(name) or NO_CHECKSUM)
                for partition, name in names.items()
            }

        return await asyncio.to_thread(read) if partitions else {}

    async def losses(self, partitions: Collection[int] | None = None) -> list[Loss]:
        """What reading on from the ledger's positions would miss, in these partitions or in all."""
        count = await self._topic.partition_count()
        # A recreated topic may have fewer partitions, and the others then have no reader to miss them.
        vanished = range(count, await self._read_reach())
        places = await self.places([*(range(count) if partitions is None else partitions), *vanished])
        spans = await self._spans(places)
        losses = []
        for partition, place in places.items():
            reason = await self._find_loss(partition, place, spans[partition])
            # Another worker may have read on while Kafka was being asked.
            if reason and place == (await self.places([partition]))[partition]:
                losses.append(Loss(self._settings.log_name(partition), reason, place.position, spans[partition].start))
        return losses

    async def replaced(self, places: Mapping[int, Place]) -> set[int]:
        """The partitions that are no longer the ones that the ledger read."""
        spans = await self._spans(places) if any(place.position for place in places.values()) else {}
        return {number for number, span in spans.items() if await self._was_replaced(number, places[number], span)}

    async def reach_notes(self, partitions: Collection[int]) -> list[Chunk]:
        """What to commit beside these partitions' records, so that they are missed if the topic loses them."""
        reach = max(partitions) + 1
        if reach <= self._reach or reach <= await self._read_reach():
            return []
        return [Chunk(self._reach_log, self._reach, reach, [], [])]

    async def _read_reach(self) -> int:
        self._reach = await asyncio.to_thread(lambda: self._ledger.snapshot().position(self._reach_log) or 0)
        return self._reach

    async def _spans(self, partitions: Collection[int]) -> dict[int, range]:
        spans = await self._topic.spans()
        return {partition: spans[partition] if partition < len(spans) else range(0) for partition in partitions}

    async def _find_loss(self, partition: int, place: Place, span: range) -> str | None:
        if place.position < span.start:
            return f"Kafka dropped offsets {place.position} to {span.start - 1} before they were read"
        if await self._was_replaced(partition, place, span):
            return f"the topic was recreated or cut short after it had been read up to offset {place.position}"
        return None

    async def _was_replaced(self, partition: int, place: Place, span: range) -> bool:
        """aiokafka knows no topic ids, so this reads the last record that the ledger took once more."""
        if place.checksum == NO_CHECKSUM or place.position - 1 not in span:
            return place.position > span.stop
        record = await self._topic.record_at(partition, place.position - 1)
        return record is not None and checksum_of(record) != place.checksum


def losses_ahead(ledger: Ledger, settings: KafkaSettings) -> list[str]:
    """Each loss that would stop a worker, in words."""

    async def find() -> list[Loss]:
        async with Topic(settings) as topic:
            return await LossDetector(ledger, topic, settings).losses()

    return [f"{loss.log}: {loss.reason}" for loss in asyncio.run(find())]
