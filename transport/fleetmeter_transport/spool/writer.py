import contextlib
import fcntl
import logging
import os
import platform
import re
import secrets
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

import msgspec

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.spool_counts import REPORT_INTERVAL_S, SpoolCount
from fleetmeter_transport.spool.layout import (
    SEGMENT_SPAN,
    Header,
    bar_earlier_shippers,
    partition_paths,
    segment_numbers,
    segment_path,
)
from fleetmeter_transport.spool.reader import SpoolPartition

SEGMENT_BYTES_MAX = 16 * 2**20
SYNC_INTERVAL_S = 0.5
# Below this much free space no new call should start, so that those in flight can still be recorded.
RESERVE_BYTES = 32 * 2**20
# Senders choose the keys. Past this many, the next report closes their counts, and those that go on begin anew.
_COUNTED_KEYS_MAX = 1_000

log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode
_find_calls = re.compile(rb'"type"\s*:\s*"call"').findall


class SpoolFull(FleetmeterError):
    """The spool cannot take a record now. Nothing of that record was kept."""


class SpoolWriter:
    """Appends records to a partition of its own, and counts their calls. Safe to share between threads.

    Given a `node`, it reports from the start, so that the ledger misses it even if no call of it ever arrives.
    """

    def __init__(
        self, spool: Path, *, node: str | None = None, clock: Callable[[], float] = fleet_clock.seconds
    ) -> None:
        self._node, self._always_reports, self._clock = node or platform.node(), node is not None, clock
        # The latest of each key.
        self._counts: dict[str, SpoolCount] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._unsynced = False
        try:
            self.partition, self._partition_fd, self._locks = _claim_partition(spool)
            # A backup may hold a `shipped` note that is newer than its segments, and nothing before that is read.
            shipped_into = (SpoolPartition(self.partition).shipped - 1) // SEGMENT_SPAN
            self._number = max([shipped_into, *segment_numbers(self.partition)])
            abandoned = SpoolPartition(self.partition).unclosed_counts()
            self._fd = self._open_next_segment()
        except OSError as error:
            raise FleetmeterError(f"Cannot write the spool in {spool}: {error.strerror}.") from error
        self._write_counts(count.next(0, count.ended_at_us, closed=True) for count in abandoned)
        self._report()
        self._syncer = threading.Thread(target=self._sync_often, name="spool-sync", daemon=True)
        self._syncer.start()

    def append(self, key: str, lines: bytes) -> None:
        """Write one record. It then survives this process, but a power cut only after the next sync."""
        if not lines.endswith(b"\n"):
            lines += b"\n"
        calls = len(_find_calls(lines))
        with self._lock:
            try:
                if self._size >= SEGMENT_BYTES_MAX:
                    self._roll()
                count = self._next_count(key[:NAME_LENGTH_MAX], calls) if calls else None
                self._write(b"%b\n%b" % (_encode(Header(key, len(lines), count)), lines))
                if count:
                    self._counts[count.record_key] = count
            except OSError as error:
                raise SpoolFull(f"Cannot write the spool in {self.partition.parent}: {error.strerror}.") from error

    def has_room(self) -> bool:
        disk = os.fstatvfs(self._partition_fd)
        return disk.f_bavail * disk.f_frsize >= RESERVE_BYTES

    def sync(self) -> None:
        """Block until all that was appended is on disk."""
        with self._lock:
            self._unsynced = False
            # The disk may take long, and appends must not wait for it.
            fd = os.dup(self._fd)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def close(self) -> None:
        self._closing.set()
        self._syncer.join()
        with self._lock:
            self._close_counts()
        self.sync()
        os.close(self._fd)
        self._locks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_count(self, key: str, calls: int, *, closed: bool = False) -> SpoolCount:
        now_us = int(self._clock() * 1e6)
        latest = self._counts.get(key) or SpoolCount(self._node, key, now_us, 0, 0, now_us, now_us)
        return latest.next(calls, now_us, closed=closed)

    def _report(self) -> None:
        """Write how many calls there have been, which shows a reader any that it has missed."""
        self._reported_in = self._clock() // REPORT_INTERVAL_S
        if len(self._counts) > _COUNTED_KEYS_MAX:
            self._close_counts()
        keys = {*self._counts, self._node} if self._always_reports else self._counts
        self._counts = {key: self._next_count(key, 0) for key in keys}
        self._write_counts(self._counts.values())

    def _begin_interval(self) -> None:
        """With a new segment, so that calls which are safe elsewhere do not stay on a quiet node's disk for good."""
        with contextlib.suppress(OSError):
            # Beforehand, so that appends need not wait for the disk.
            self.sync()
        with self._lock:
            try:
                self._roll() if self._size else self._report()
            except OSError:
                self._report()

    def _close_counts(self) -> None:
        self._write_counts(self._next_count(key, 0, closed=True) for key in self._counts)
        self._counts = {}

    def _write_counts(self, counts: Iterable[SpoolCount]) -> None:
        # On a full disk the calls matter more, and the ledger then shows this spool as silent.
        with contextlib.suppress(OSError):
            self._write(b"".join(_encode(Header(count.record_key, 0, count)) + b"\n" for count in counts))

    def _write(self, framed: bytes) -> None:
        written = 0
        try:
            while written < len(framed):
                written += os.pwrite(self._fd, framed[written:], self._size + written)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise
        self._size += written
        self._unsynced = True

    def _roll(self) -> None:
        os.fsync(self._fd)
        full, self._fd = self._fd, self._open_next_segment()
        os.close(full)
        self._report()

    def _open_next_segment(self) -> int:
        fd = os.open(segment_path(self.partition, self._number + 1), os.O_WRONLY | os.O_CREAT, 0o644)
        os.fsync(self._partition_fd)
        self._number += 1
        self._size = 0
        return fd

    def _sync_often(self) -> None:
        while not self._closing.wait(SYNC_INTERVAL_S):
            if self._clock() // REPORT_INTERVAL_S != self._reported_in:
                self._begin_interval()
            if self._unsynced:
                try:
                    self.sync()
                except OSError as error:
                    log.error("Cannot flush the spool in %s to disk: %s", self.partition, error.strerror)


def _claim_partition(spool: Path) -> tuple[Path, int, contextlib.ExitStack]:
    """Lock a partition that no process holds, or a new one. Reusing partitions keeps the ledger's positions few."""
    while True:
        for partition in partition_paths(spool):
            with contextlib.ExitStack() as locks, contextlib.suppress(BlockingIOError):
                locks.callback(os.close, fd := os.open(partition, os.O_RDONLY))
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                bar_earlier_shippers(locks, partition)
                return partition, fd, locks.pop_all()
        # A random name, so that a spool that was deleted and begun again inherits no position.
        (spool / f"lane-{secrets.token_hex(8)}").mkdir(parents=True)
