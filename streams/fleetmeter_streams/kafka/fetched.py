"""Kafka's record batches, from the wire to the step's chunks."""

import contextlib
import zlib
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fleetmeter_core.records import NO_CHECKSUM, Chunk
from fleetmeter_core.spool_counts import SpoolCount
from fleetmeter_transport.kafka import KafkaUnavailable
from fleetmeter_transport.kafka.topic import COUNTS_HEADER

# A tiny record costs the step about as much memory as one of this size.
_RECORD_BYTES_MIN = 320

_decode_counts = msgspec.json.Decoder(list[SpoolCount]).decode


@dataclass
class Fetched:
    """What is left of one fetch of one partition, from offset `start` on, still compressed."""

    partition: int
    start: int
    # A batch keeps what it decompressed, so each is let go as it is used.
    batches: deque[Any]
    # The first offsets of the batches whose transactions were aborted.
    aborted: Collection[int] = ()


@dataclass
class Pending:
    """The records of one partition that wait for the next commit."""

    start: int
    end: int
    records: list[bytes] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    # The record just before `end`, if one is there.
    last: Any = None
    # Offsets between `start` and `end` that Kafka no longer has, which only compaction causes.
    missing_count: int = 0
    counts: list[SpoolCount] = field(default_factory=list)

    def take(self, batch: Any, *, aborted: bool = False) -> int:
        """Add the batch's records from `end` on, and return their size."""
        if not batch.validate_crc():
            raise KafkaUnavailable(f"Kafka sent a damaged batch at offset {batch.base_offset}.")
        if batch.next_offset <= self.end:
            return 0
        self.missing_count += max(batch.base_offset - self.end, 0)
        first = max(batch.base_offset, self.end)
        self.end, self.last = batch.next_offset, None
        if batch.is_control_batch or aborted:
            return 0
        # A list of the records themselves would keep the garbage collector busy.
        last = None
        values = [(last := record).value or b"" for record in batch if record.offset >= first]
        self.records += values
        # Only in a compacted batch are these not the true offsets.
        self.offsets += range(first, first + len(values))
        self.missing_count += self.end - first - len(values)
        if last is not None and last.offset == self.end - 1:
            self.last = last
            # The counts are of the whole batch. Another producer may put anything in a header.
            if first == batch.base_offset and (counts := dict(last.headers).get(COUNTS_HEADER)):
                with contextlib.suppress(ValueError):
                    self.counts += _decode_counts(counts)
        return max(sum(map(len, values)), len(values) * _RECORD_BYTES_MIN)

    def chunk(self, log: str, gap: str | None) -> Chunk:
        checksum = NO_CHECKSUM if self.last is None else checksum_of(self.last)
        return Chunk(log, self.start, self.end, self.records, self.offsets, checksum, gap, counts=self.counts)


def checksum_of(record: Any) -> int:
    """Tells a record from the one at the same offset of a recreated topic, even one with the same contents."""
    return zlib.crc32(record.value or b"", record.timestamp % 2**32) + 1
