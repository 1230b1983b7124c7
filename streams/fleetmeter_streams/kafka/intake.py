"""Gathers fetched records into batches for the step.

The ledger's positions are the only truth. What Faust delivers twice, out of turn, or for a partition that another
worker has taken over is dropped here or refused by the ledger. So no rebalance waits for a commit, however long.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping

from fleetmeter_core.kafka import Outage, Topic
from fleetmeter_core.records import Chunk
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.kafka.fetched import NO_MARK, Fetched, Pending
from fleetmeter_streams.kafka.losses import Place, RecordsLost, find_loss, was_replaced
from fleetmeter_streams.step import BATCH_BYTES_MAX, StalePosition, Step

# One commit a second keeps a call within 3 s of a query, and the files few.
COMMIT_INTERVAL_S = 1
RETRY_INTERVAL_S = 1

log = logging.getLogger(__name__)


class Intake:
    def __init__(self, step: Step, topic: Topic, settings: KafkaSettings, *, accept_loss: bool) -> None:
        # Asks the consumer to go back to the ledger's positions.
        self.rewind_wanted = True
        self._step = step
        self._topic = topic
        self._settings = settings
        self._accept_loss = accept_loss
        self._outage = Outage("worker")
        # The step and the topic each serve one caller at a time.
        self._turn = asyncio.Lock()
        self._pending: dict[int, Pending] = {}
        self._pending_bytes = 0
        self._commit_due_at_s = 0.0

    async def add(self, fetched: Fetched) -> None:
        """Take in a fetch, committing whenever a batch is full. That bounds memory, however well it was compressed."""
        partition, reached = fetched.partition, fetched.start
        async with self._turn:
            while fetched.batches:
                if partition not in self._pending:
                    position = (await self._places([partition]))[partition].position
                    self._pending[partition] = Pending(position, position)
                if reached > self._pending[partition].end:
                    self.rewind_wanted = True
                    return
                reached = fetched.batches[0].next_offset
                self._pending_bytes += self._pending[partition].take(fetched.batches.popleft())
                while self._pending_bytes >= BATCH_BYTES_MAX and not await self._commit():
                    await asyncio.sleep(RETRY_INTERVAL_S)

    async def commit_if_due(self) -> None:
        async with self._turn:
            if time.monotonic() >= self._commit_due_at_s:
                await self._commit()

    async def ends(self) -> dict[int, int] | None:
        """The offset that follows each partition's last record, or None while Kafka is unavailable."""
        async with self._turn:
            with self._outage.watching():
                return {partition: span.stop for partition, span in enumerate(await self._topic.spans())}
        return None

    async def has_stored(self, ends: Mapping[int, int]) -> bool:
        """Whether the ledger has reached `ends`. If only a commit was missing for that, this makes it."""
        async with self._turn:
            places = await self._places(ends)
            behind = [partition for partition, end in ends.items() if places[partition].position < end]
            if behind and all(p in self._pending and self._pending[p].end >= ends[p] for p in behind):
                await self._commit()
            return not behind

    async def audit(self, partitions: Collection[int]) -> dict[int, int] | None:
        """The ledger's positions, or None while Kafka is unavailable. Raises RecordsLost if any cannot be read from."""
        async with self._turn:
            with self._outage.watching():
                # Records that are already here are not lost, whatever Kafka has dropped since.
                if not await self._commit():
                    return None
                # A recreated topic may have fewer partitions, and the others then have no reader to miss them.
                vanished = range(await self._topic.partition_count(), self._settings.partitions)
                places = await self._places([*partitions, *vanished])
                spans = dict(enumerate(await self._topic.spans()))
                for partition, place in places.items():
                    await self._check(partition, place, spans.get(partition, range(0)))
                self._outage.ended()
                return {partition: place.position for partition, place in (await self._places(partitions)).items()}
        return None

    async def finish(self) -> None:
        async with self._turn:
            await self._commit()
            await asyncio.to_thread(self._step.publish)

    async def _check(self, partition: int, place: Place, span: range) -> None:
        reason = await find_loss(self._topic, partition, place, span)
        # Another worker may have read on while Kafka was being asked.
        if reason and place == (await self._places([partition]))[partition]:
            gap = self._allow(partition, reason)
            name = self._settings.log_name(partition)
            await self._apply([Chunk(name, place.position, span.start, [], [], mark=NO_MARK, gap=gap)])

    def _allow(self, partition: int, loss: str) -> str:
        name = self._settings.log_name(partition)
        if not self._accept_loss:
            raise RecordsLost(name, loss)
        log.warning("Noting a loss in %s: %s.", name, loss)
        return loss

    async def _commit(self) -> bool:
        """Empty the pending records into the ledger, or return False if that must wait for Kafka."""
        done = False
        with self._outage.watching():
            chunks = await self._continuing_chunks()
            self._pending, self._pending_bytes = {}, 0
            if chunks:
                self._outage.ended()
                await self._apply(chunks)
            done = True
        await asyncio.to_thread(self._step.tend)
        self._commit_due_at_s = time.monotonic() + COMMIT_INTERVAL_S
        return done

    async def _continuing_chunks(self) -> list[Chunk]:
        """The pending records that really follow those in the ledger. A topic can be replaced under a live reader."""
        advanced = {partition: pending for partition, pending in self._pending.items() if pending.end > pending.start}
        chunks = []
        for partition, place in (await self._places(advanced)).items():
            pending = advanced[partition]
            if place.position != pending.start or await was_replaced(self._topic, partition, place):
                self.rewind_wanted = True
                continue
            loss = f"compaction removed {pending.missing_count} records before they were read"
            gap = self._allow(partition, loss) if pending.missing_count else None
            chunks.append(pending.chunk(self._settings.log_name(partition), gap))
        return chunks

    async def _apply(self, chunks: list[Chunk]) -> None:
        try:
            await asyncio.to_thread(self._step.apply, chunks)
        except StalePosition:
            self.rewind_wanted = True

    async def _places(self, partitions: Collection[int]) -> dict[int, Place]:
        def read() -> dict[int, Place]:
            snapshot = self._step.ledger.snapshot()
            names = {partition: self._settings.log_name(partition) for partition in partitions}
            return {
                partition: Place(snapshot.position(name) or 0, snapshot.mark(name) or NO_MARK)
                for partition, name in names.items()
            }

        return await asyncio.to_thread(read) if partitions else {}
