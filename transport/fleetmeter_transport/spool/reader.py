import contextlib
import fcntl
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.records import NO_CHECKSUM, Chunk
from fleetmeter_core.spool_counts import SpoolCount, joined
from fleetmeter_transport.disk import flush
from fleetmeter_transport.spool.layout import (
    HEADER_START,
    SEGMENT_SPAN,
    Header,
    journal_folder,
    partition_paths,
    segment_numbers,
    segment_path,
    stored_folder,
)

# The key of bytes that have no header, such as the rubble of a power cut.
UNFRAMED_KEY = "unframed"
# Of each partition. A ledger that is restored from a daily backup then loses nothing, up to about 250,000 calls.
STORED_KEPT_S = 2 * 86_400
STORED_BYTES_MAX = 256 * 2**20
# Enough to hold the ids and times of a few calls.
_CHECKSUMMED_BYTES = 4096

_decode_header = msgspec.json.Decoder(Header).decode


@dataclass
class Read:
    """Records in order, with each one's key and position, and the position that follows them."""

    end: int
    # Before `end` where that has moved on to a later segment.
    records_end: int = 0
    keys: list[str] = field(default_factory=list)
    records: list[bytes] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    # One for each record, and those that came without a record.
    counts: list[SpoolCount | None] = field(default_factory=list)
    lone_counts: list[SpoolCount] = field(default_factory=list)
    gap: str | None = None
    cut_short: bool = False

    def add(self, key: str, record: bytes, size: int, count: SpoolCount | None = None) -> None:
        if count and not record:
            self.lone_counts.append(count)
        else:
            self.keys.append(key)
            self.records.append(record)
            self.offsets.append(self.end)
            self.counts.append(count)
        self.end = self.records_end = self.end + size

    def all_counts(self) -> list[SpoolCount]:
        return joined([*filter(None, self.counts), *self.lone_counts])


@dataclass(frozen=True)
class SpoolPartition:
    path: Path

    @property
    def name(self) -> str:
        return f"spool/{self.path.name}"

    def read(self, position: int, bytes_max: int) -> Read | None:
        """About `bytes_max` of whole records from `position` on, or None if there is nothing new."""
        read = self.peek(position, bytes_max)
        if read and read.records:
            _flush_journals(journal_folder(self.path.parent))
        return read

    def peek(self, position: int, bytes_max: int) -> Read | None:
        """The same, for one who passes none of it on, and so need not wait for the disk."""
        numbers = segment_numbers(self.path)
        read = Read(max(position, self.shipped))
        for number in numbers:
            wanted, offset = divmod(read.end, SEGMENT_SPAN)
            if number < wanted:
                continue
            if number > wanted:
                read.gap = f"segments {wanted} to {number - 1} of {self.path} were deleted before they were read"
                read.end, offset = number * SEGMENT_SPAN, 0
            try:
                bytes_max -= self._read_segment(read, number, offset, bytes_max, sealed=number != numbers[-1])
            except FileNotFoundError:
                # Another reader has just released it, so the caller's position is stale.
                return None
            read.cut_short = bytes_max <= 0
            if read.cut_short or read.end // SEGMENT_SPAN == number:
                break
        return read if read.end != position else None

    def read_chunk(self, position: int, checksum: int | None, bytes_max: int) -> Chunk | None:
        self._take_back(position)
        read = self.read(self.resume_at(position, checksum), bytes_max)
        if read is None or not (read.records or read.lone_counts or read.gap):
            return None
        # The position stays right behind a record, so that there are bytes before it to know the partition by.
        end = read.end if read.gap else read.records_end
        checksum, counts = self.checksum_before(end), read.all_counts()
        return Chunk(self.name, position, end, read.records, read.offsets, checksum, read.gap, read.cut_short, counts)

    def unclosed_counts(self) -> list[SpoolCount]:
        """How far a writer that was killed had got. Each segment begins with all counts, so the last one tells."""
        read = Read(0)
        for number in segment_numbers(self.path)[-1:]:
            self._read_segment(read, number, 0, SEGMENT_SPAN, sealed=True)
        in_order = sorted(read.all_counts(), key=lambda count: (count.end_call, count.closed))
        return [count for count in {count.numbering: count for count in in_order}.values() if not count.closed]

    def resume_at(self, position: int, checksum: int | None) -> int:
        """Where a reader goes on: at its position, or at the start if this is not the partition that it read.

        A partition that was restored from a backup numbers its segments again, and fills them with other records.
        Reading it from the start skips none of those, and the stream counts the rest once.
        """
        numbers, wanted = segment_numbers(self.path), position // SEGMENT_SPAN
        if not numbers or numbers[0] > wanted:
            return position
        # With no checksum to compare, a segment that should have been released long ago gives a restore away.
        same = self.checksum_before(position) == checksum if checksum else numbers[0] == wanted
        return position if same else numbers[0] * SEGMENT_SPAN

    def release(self, position: int) -> None:
        """Set aside the segments that end before `position`, for a ledger that is restored to read again."""
        stored = stored_folder(self.path)
        if not (released := self._segments_before(position)):
            return
        for path in released:
            try:
                stored.mkdir(exist_ok=True)
                path.replace(stored / path.name)
            except OSError:
                path.unlink(missing_ok=True)
        room_bytes = STORED_BYTES_MAX if shutil.disk_usage(self.path).free > 4 * STORED_BYTES_MAX else 0
        # A clock that has jumped ahead must not delete what a restore would need.
        now_s = min(time.time(), fleet_clock.seconds())
        for number in reversed(segment_numbers(stored)):
            with contextlib.suppress(FileNotFoundError):
                status = segment_path(stored, number).stat()
                room_bytes -= status.st_size
                if room_bytes < 0 or now_s - status.st_mtime > STORED_KEPT_S:
                    segment_path(stored, number).unlink()

    def delete_before(self, position: int) -> None:
        stored = stored_folder(self.path)
        for path in (*self._segments_before(position), *(segment_path(stored, n) for n in segment_numbers(stored))):
            path.unlink(missing_ok=True)

    def _segments_before(self, position: int) -> list[Path]:
        """The last one is never among them, since it carries the numbering on."""
        numbers = segment_numbers(self.path)[:-1]
        return [segment_path(self.path, number) for number in numbers if number < position // SEGMENT_SPAN]

    def _take_back(self, position: int) -> None:
        """Return the stored segments that a reader at `position` has yet to read."""
        stored, first = stored_folder(self.path), min(segment_numbers(self.path), default=0)
        wanted = range(position // SEGMENT_SPAN, first)
        for number in reversed([number for number in segment_numbers(stored) if number in wanted] if wanted else []):
            with contextlib.suppress(FileNotFoundError):
                segment_path(stored, number).replace(segment_path(self.path, number))

    @property
    def shipped(self) -> int:
        """The position up to which Kafka has acknowledged this partition."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((self.path / "shipped").read_text())
        return 0

    def mark_shipped(self, position: int) -> None:
        # Not synced: losing this note only sends records again, and the stream counts them once.
        draft = self.path / "shipped.new"
        draft.write_text(str(position))
        draft.replace(self.path / "shipped")
        self.delete_before(position)

    def unmark_shipped(self) -> None:
        """By an outdated note, the next shipper would take the segments that are deleted after it for lost."""
        (self.path / "shipped").unlink(missing_ok=True)

    def bytes_after(self, position: int) -> int:
        """How much of the partition a reader at `position` has yet to read."""
        wanted, offset = divmod(max(position, self.shipped), SEGMENT_SPAN)
        total = 0
        for number in segment_numbers(self.path):
            with contextlib.suppress(FileNotFoundError):
                if number >= wanted:
                    total += max(segment_path(self.path, number).stat().st_size - offset * (number == wanted), 0)
        return total

    def overwrite(self, changes: Callable[[bytes], Iterable[tuple[int, bytes]]], *, changed_since: float) -> None:
        """In each segment, write the bytes that `changes` gives for its content, at their offsets."""
        # In the order in which segments move, so that none slips past.
        for folder in (self.path, stored_folder(self.path)):
            for path in (segment_path(folder, number) for number in segment_numbers(folder)):
                with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
                    if os.fstat(file.fileno()).st_mtime >= changed_since and (found := list(changes(file.readall()))):
                        fcntl.flock(file, fcntl.LOCK_EX)
                        for offset, content in found:
                            os.pwrite(file.fileno(), content, offset)
                        os.fsync(file.fileno())

    def checksum_before(self, position: int) -> int:
        number, offset = divmod(position, SEGMENT_SPAN)
        try:
            with segment_path(self.path, number).open("rb") as file:
                start = file.seek(max(offset - _CHECKSUMMED_BYTES, 0))
                last_bytes = file.read(offset - start)
        except FileNotFoundError:
            return NO_CHECKSUM
        return zlib.crc32(last_bytes) + 1 if last_bytes else NO_CHECKSUM

    def _read_segment(self, read: Read, number: int, offset: int, bytes_max: int, *, sealed: bool) -> int:
        """Add the segment's records from `offset` on to `read`, and return their size."""
        start = read.end
        with segment_path(self.path, number).open("rb", buffering=2**18) as file:
            # Half of an overwrite would be a broken line.
            fcntl.flock(file, fcntl.LOCK_SH)
            file.seek(offset)
            while read.end - start < bytes_max:
                line = file.readline()
                if not line.endswith(b"\n") and not (sealed and line):
                    taken = read.end - start
                    if sealed:
                        read.end = (number + 1) * SEGMENT_SPAN
                    return taken
                try:
                    header = _decode_header(line)
                except msgspec.DecodeError, UnicodeDecodeError:
                    # A header that follows a torn line starts the next record.
                    size = line.find(HEADER_START, 1)
                    if size > 0:
                        file.seek(size - len(line), 1)
                        line = line[:size]
                    read.add(UNFRAMED_KEY, line, len(line))
                    continue
                record = file.read(header.size)
                if len(record) == header.size:
                    read.add(header.key, record, len(line) + len(record), header.count)
                elif sealed:
                    # A record counts whole or not at all. As one line after its header, it goes to `rejects`.
                    read.add(header.key, (line + record).replace(b"\n", b" "), len(line) + len(record))
                else:
                    break
        return read.end - start


def _flush_journals(folder: Path) -> None:
    """A proxy notes a call's end before it spools it, and that note must be on disk before the call goes further.

    Otherwise a power cut could leave the call both in the ledger and in flight, to be recorded again as interrupted.
    """
    for path in (*folder.glob("*.ndjson"), folder):
        # Neither a proxy that has just stopped nor a full disk may hold up the records.
        with contextlib.suppress(OSError):
            flush(path)


def spool_partitions(spool: Path) -> list[SpoolPartition]:
    return [SpoolPartition(path) for path in partition_paths(spool)]


def spool_bytes(spool: Path) -> int:
    """What the spool holds that Kafka has not acknowledged."""
    return sum(partition.bytes_after(0) for partition in spool_partitions(spool))
