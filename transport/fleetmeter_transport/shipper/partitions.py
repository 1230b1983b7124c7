"""Keeps the spool's partitions flowing to Kafka."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from fleetmeter_core.clock import Pulse
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_transport.kafka import Outage, Topic, security_options
from fleetmeter_transport.shipper.publish import CountedRecord, publish_counted
from fleetmeter_transport.spool import SpoolPartition, spool_partitions
from fleetmeter_transport.spool.layout import bar_earlier_shippers, hold_lock
from fleetmeter_transport.spool.reader import Read

POLL_INTERVAL_S = 0.5
# How often to look for new partitions, and for those whose shipper has died.
CLAIM_INTERVAL_S = 1
RETRY_INTERVAL_S = 1.0
DRAIN_TIMEOUT_S = 10
# Small enough that encoding it does not hold up a proxy's streams.
READ_BYTES_MAX = 2**20

log = logging.getLogger(__name__)


async def ship(
    settings: Settings,
    stop: asyncio.Event,
    *,
    drain_timeout_s: float | None = DRAIN_TIMEOUT_S,
    pulse: Pulse | None = None,
) -> None:
    """Ship each spool partition that no other process ships, until `stop` is set and then what is left."""
    with contextlib.closing(_Claims(settings.spool_dir)) as claims:
        async with Topic(settings.kafka) as topic, asyncio.TaskGroup() as tasks:
            flow = tasks.create_task(_flow(topic, claims, stop, pulse or Pulse()))
            await stop.wait()
            await asyncio.wait([flow], timeout=drain_timeout_s)
            flow.cancel()
        if waiting_bytes := sum(claim.bytes_waiting for claim in claims.held.values()):
            log.warning("%d bytes of events stay in %s until the next start.", waiting_bytes, settings.spool_dir)


def ship_all(settings: Settings) -> None:
    """Ship what the spool holds now, however long it takes, unless Kafka fails."""
    stop = asyncio.Event()
    stop.set()
    asyncio.run(ship(settings, stop, drain_timeout_s=None))


@contextlib.contextmanager
def shipping(settings: Settings) -> Iterator[Pulse | None]:
    """Run `ship` in a thread for the length of the block, if there is a Kafka to ship to."""
    if not settings.kafka.servers:
        yield None
        return
    # A missing password or certificate is an error of the caller's, not of the thread.
    security_options(settings.kafka)
    stop, loop, pulse = asyncio.Event(), asyncio.new_event_loop(), Pulse()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(ship(settings, stop, pulse=pulse))

    thread = threading.Thread(target=run, name="shipper")
    thread.start()
    try:
        yield pulse
    finally:
        if thread.is_alive():
            loop.call_soon_threadsafe(stop.set)
        thread.join()


class _Claim:
    """A partition that this process ships. Its lock keeps other shippers off until the process ends."""

    def __init__(self, partition: SpoolPartition, locks: contextlib.ExitStack) -> None:
        self.locks = locks
        self._partition = partition
        self._position = self._noted = partition.shipped

    @property
    def bytes_waiting(self) -> int:
        return self._partition.bytes_after(self._position)

    async def ship_some(self, topic: Topic) -> bool:
        """Ship one read, and say whether more may be waiting."""
        start = self._position
        # Reading waits for the disk, and this loop may be a proxy's.
        read = await asyncio.to_thread(self._partition.read, start, READ_BYTES_MAX) if self.bytes_waiting else None
        if read is None:
            self._note_position()
            return False
        await publish_counted(topic, _counted_records(read))
        self._position = read.end
        # A crash here sends these records again, and the stream counts them once.
        self._note_position()
        # A partition that was never shipped has lost its first segments to the embedded worker, which stored them.
        if read.gap and start:
            log.error("Events may be lost: %s.", read.gap)
        return read.cut_short

    def _note_position(self) -> None:
        if self._noted != self._position:
            try:
                self._partition.mark_shipped(self._position)
                self._noted = self._position
            except OSError:
                # A full disk has no room for the note, and needs the segments deleted all the more.
                self._partition.unmark_shipped()
                self._partition.delete_before(self._position)


def _counted_records(read: Read) -> list[CountedRecord]:
    """A count without a record goes with the last record of its key, so that it overtakes none of its calls."""
    counts = ([count] if count else [] for count in read.counts)
    records = list(map(CountedRecord, read.keys, read.records, counts, strict=True))
    last_by_key = {record.key: record for record in records}
    for count in read.lone_counts:
        if count.record_key not in last_by_key:
            records.append(last_by_key.setdefault(count.record_key, CountedRecord(count.record_key, b"", [])))
        last_by_key[count.record_key].counts.append(count)
    return records


class _Claims:
    def __init__(self, spool: Path) -> None:
        self.held: dict[SpoolPartition, _Claim] = {}
        self._spool = spool

    def renew(self) -> None:
        for partition in self.held.keys() - (present := set(spool_partitions(self._spool))):
            self.held.pop(partition).locks.close()
        for partition in present - self.held.keys():
            with contextlib.ExitStack() as locks, contextlib.suppress(BlockingIOError):
                bar_earlier_shippers(locks, partition.path)
                hold_lock(locks, partition.path / "shipping.lock")
                self.held[partition] = _Claim(partition, locks.pop_all())

    def close(self) -> None:
        while self.held:
            self.held.popitem()[1].locks.close()


async def _flow(topic: Topic, claims: _Claims, stop: asyncio.Event, pulse: Pulse) -> None:
    outage = Outage("shipper")
    claim_due_at_s = 0.0
    while True:
        # What was written before the stop is in the spool by the time that a later round reads it.
        last_round = stop.is_set()
        pause_s = RETRY_INTERVAL_S
        with outage.watching((FleetmeterError, OSError)):
            if last_round or time.monotonic() >= claim_due_at_s:
                claims.renew()
                claim_due_at_s = time.monotonic() + CLAIM_INTERVAL_S
            await topic.partition_count()
            more = any([await claim.ship_some(topic) for claim in claims.held.values()])
            outage.ended()
            pulse.beat()
            if more:
                continue
            pause_s = POLL_INTERVAL_S if claims.held else CLAIM_INTERVAL_S
        if last_round:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause_s):
                await stop.wait()
