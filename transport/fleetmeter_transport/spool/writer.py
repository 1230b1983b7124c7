import contextlib
import fcntl
import logging
import os
import secrets
import threading
from pathlib import Path
from typing import Self

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_transport.spool.layout import SEGMENT_SPAN, Header, partition_paths, segment_numbers, segment_path
from fleetmeter_transport.spool.reader import SpoolPartition

SEGMENT_BYTES_MAX = 16 * 2**20
SYNC_INTERVAL_S = 0.5
# Below this much free space no new call should start, so that those in flight can still be recorded.
RESERVE_BYTES = 32 * 2**20

log = logging.getLogger(__name__)
_encode = msgspec.json.Encoder().encode


class SpoolFull(FleetmeterError):
    """The spool cannot take a record now. Nothing of that record was kept."""


class SpoolWriter:
    """Appends records to a partition of its own. Safe to share between threads."""

    def __init__(self, spool: Path) -> None:
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._unsynced = False
        try:
            self.partition, self._partition_fd = _claim_partition(spool)
            # A backup may hold a `shipped` note that is newer than its segments, and nothing before that is read.
            shipped_into = (SpoolPartition(self.partition).shipped - 1) // SEGMENT_SPAN
            self._number = max([shipped_into, *segment_numbers(self.partition)])
            self._fd = self._open_next_segment()
        except OSError as error:
            raise FleetmeterError(f"Cannot write the spool in {spool}: {error.strerror}.") from error
        self._syncer = threading.Thread(target=self._sync_often, name="spool-sync", daemon=True)
        self._syncer.start()

    def append(self, key: str, lines: bytes) -> None:
        """Write one record. It then survives this process, but a power cut only after the next sync."""
        if not lines.endswith(b"\n"):
            lines += b"\n"
        framed = b"%b\n%b" % (_encode(Header(key, len(lines))), lines)
        with self._lock:
            try:
                if self._size >= SEGMENT_BYTES_MAX:
                    self._roll()
                self._write(framed)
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
        self.sync()
        os.close(self._fd)
        os.close(self._partition_fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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

    def _open_next_segment(self) -> int:
        fd = os.open(segment_path(self.partition, self._number + 1), os.O_WRONLY | os.O_CREAT, 0o644)
        os.fsync(self._partition_fd)
        self._number += 1
        self._size = 0
        return fd

    def _sync_often(self) -> None:
        while not self._closing.wait(SYNC_INTERVAL_S):
            if self._unsynced:
                try:
                    self.sync()
                except OSError as error:
                    log.error("Cannot flush the spool in %s to disk: %s", self.partition, error.strerror)


def _claim_partition(spool: Path) -> tuple[Path, int]:
    """Lock a partition that no process holds, or a new one. Reusing partitions keeps the ledger's positions few."""
    while True:
        for partition in partition_paths(spool):
            fd = os.open(partition, os.O_RDONLY)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
            else:
                return partition, fd
        # A random name, so that a spool that was deleted and begun again inherits no position.
        (spool / f"lane-{secrets.token_hex(8)}").mkdir(parents=True)
