"""Gathers fetched records into batches for the step.

The ledger's positions are the only truth. What Faust delivers twice, out of turn, or for a partition that another
worker has taken over is dropped here or refused by the ledger. So no rebalance waits for a commit, however long.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from fleetmeter_core.records import NO_CHECKSUM, Chunk
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.kafka.fetched import Fetched, Pending
from fleetmeter_streams.kafka.losses import LossDetector, RecordsLost
from fleetmeter_streams.step import BATCH_BYTES_MAX, TEND_WAIT_S, StalePosition, Step
from fleetmeter_transport.kafka import Outage, Topic

RETRY_INTERVAL_S = 1
# Records that have waited this long have sat through an outage or a freeze, in which their log may have been cut short
# and written anew. Nothing joins them, so that the last of them becomes the checksum that the next commit checks.
_STALE_AFTER_S = 3

log = logging.getLogger(__name__)


class Intake:
    def __init__(self, step: Step, topic: Topic, settings: KafkaSettings, *, accept_loss: bool) -> None:
        # Asks the consumer to go back to the ledger's positions.
        self.rewind_wanted = True
        self._step = step
        # Always the same one: memory is pooled by thread, and each new pool would fault a batch's pages in anew.
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._topic = topic
        self._log_name = settings.log_name
        self._losses = LossDetector(step.ledger, topic, settings)
        self._accept_loss = accept_loss
        self._outage = Outage("worker")
        # The step and the topic each serve one caller at a time.
        self._turn = asyncio.Lock()
        self._pending: dict[int, Pending] = {}
        self._pending_bytes = 0
        self._stale_at_s = math.inf
        self.commit_due_at_s = 0.0

    async def add(self, fetched: Fetched) -> None:
        """Take in a fetch, committing whenever a batch is full. That bounds memory, however well it was compressed."""
        while fetched.batches:
            async with self._turn:
                if self._has_room():
                    await self._take_next(fetched)
            while not (self._has_room() or await self._commit_in_turn()):
                await asyncio.sleep(RETRY_INTERVAL_S)

    async def commit_if_due(self) -> None:
        async with self._turn:
            if time.monotonic() >= self.commit_due_at_s:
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
            places = await self._losses.places(ends)
            behind = [partition for partition, end in ends.items() if places[partition].position < end]
            if behind and all(p in self._pending and self._pending[p].end >= ends[p] for p in behind):
                await self._commit()
            return not behind

    async def check_positions(self, partitions: Collection[int]) -> dict[int, int] | None:
        """The ledger's positions, or None while Kafka is unavailable. Raises RecordsLost if any cannot be read from."""
        async with self._turn:
            # Records that are already here are not lost, whatever Kafka has dropped since.
            if self._pending and not await self._commit():
                return None
            with self._outage.watching():
                for name, reason, position, resume_at in await self._losses.losses(partitions):
                    self._allow(name, reason)
                    await self._apply([Chunk(name, position, resume_at, [], [], checksum=NO_CHECKSUM, gap=reason)])
                self._outage.ended()
                places = await self._losses.places(partitions)
                return {partition: place.position for partition, place in places.items()}
        return None

    async def finish(self) -> None:
        async with self._turn:
            await self._commit()
            await self._in_step_thread(self._step.finish)

    def close(self) -> None:
        self._step_thread.shutdown()

    def _has_room(self) -> bool:
        return self._pending_bytes < BATCH_BYTES_MAX and time.monotonic() < self._stale_at_s

    async def _take_next(self, fetched: Fetched) -> None:
        partition = fetched.partition
        if partition not in self._pending:
            position = (await self._losses.places([partition]))[partition].position
            self._pending[partition] = Pending(position, position)
            self._stale_at_s = min(self._stale_at_s, time.monotonic() + _STALE_AFTER_S)
        if fetched.start > self._pending[partition].end:
            self.rewind_wanted = True
            fetched.batches.clear()
            return
        batch = fetched.batches.popleft()
        fetched.start = batch.next_offset
        self._pending_bytes += self._pending[partition].take(batch, aborted=batch.base_offset in fetched.aborted)

    async def _commit_in_turn(self) -> bool:
        async with self._turn:
            return await self._commit()

    def _allow(self, name: str, loss: str) -> None:
        if not self._accept_loss:
            raise RecordsLost(name, loss)
        log.warning("Noting a loss in %s: %s.", name, loss)

    async def _commit(self) -> bool:
        """Empty the pending records into the ledger, or return False if that must wait for Kafka."""
        done, began_at_s = False, time.monotonic()
        with self._outage.watching():
            chunks = await self._continuing_chunks()
            self._pending, self._pending_bytes, self._stale_at_s = {}, 0, math.inf
            if chunks:
                self._outage.ended()
                await self._apply(chunks)
            done = True
        self.commit_due_at_s = began_at_s + self._step.pace.round_s
        await self._in_step_thread(self._step.tend, TEND_WAIT_S)
        return done

    async def _continuing_chunks(self) -> list[Chunk]:
        """The pending records that really follow those in the ledger. A topic can be replaced under a live reader."""
        advanced = {partition: pending for partition, pending in self._pending.items() if pending.end > pending.start}
        places = await self._losses.places(advanced)
        replaced = await self._losses.replaced(places)
        chunks = []
        for partition, pending in advanced.items():
            name, gap = self._log_name(partition), None
            if partition in replaced or places[partition].position != pending.start:
                self.rewind_wanted = True
                continue
            if pending.missing_count:
                self._allow(name, gap := f"compaction removed {pending.missing_count} records before they were read")
            chunks.append(pending.chunk(name, gap))
        return chunks + await self._losses.reach_notes(advanced) if chunks else []

    async def _apply(self, chunks: list[Chunk]) -> None:
        try:
            await self._in_step_thread(self._step.apply, chunks)
        except StalePosition:
            self.rewind_wanted = True

    async def _in_step_thread(self, method: Callable[..., object], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._step_thread, method, *arguments)
