"""For each call in flight, the record to write if this process is killed.

A line is a call's id, key and record, and a call's last line counts. Its final record comes here before it goes to
the spool. So the next start either resends the very record that the spool may have, which counts once, or has the
only one.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from fleetmeter_core.records import Record

# Replacing a file can wait for the disk, which an append does not, so it is done seldom.
REPLACE_AT_BYTES = 2**20

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(tuple[str, str, str]).decode


class Journal:
    """One process's file, which it keeps locked. Every method raises OSError if the disk is full."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{secrets.token_hex(8)}.ndjson"
        self._fd = self._replace(b"")
        self.unsynced = self._outdated = False

    def note(self, call_id: str, record: Record) -> None:
        """A record without lines withdraws the call."""
        self.unsynced = True
        try:
            _write(self._fd, _line(call_id, record))
        except OSError:
            # The call's earlier line now stands, and would be a second row once the spool has its final record.
            self._outdated = True
            raise

    def renew(self, records: Mapping[str, Record]) -> None:
        """Note every call that the spool does not have. The lines of all others may then be dropped."""
        lines = b"".join([_line(*entry) for entry in records.items()])
        self.unsynced = True
        if not self._outdated and os.fstat(self._fd).st_size < REPLACE_AT_BYTES:
            _write(self._fd, lines)
        else:
            old, self._fd = self._fd, self._replace(lines)
            self._outdated = False
            os.close(old)

    def sync(self) -> None:
        self.unsynced = False
        os.fsync(self._fd)

    def close(self, *, keep: bool) -> None:
        if not keep:
            self._path.unlink(missing_ok=True)
        os.close(self._fd)

    def _replace(self, lines: bytes) -> int:
        draft = self._path.with_suffix(".new")
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            _write(fd, lines)
            draft.replace(self._path)
        except OSError:
            os.close(fd)
            draft.unlink(missing_ok=True)
            raise
        return fd


def orphans(folder: Path) -> Iterator[dict[str, Record]]:
    """The records of each dead process. Its journal is deleted when the next is asked for."""
    for path in sorted(folder.glob("*.ndjson")):
        with contextlib.suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A live owner lets go of a file that it has just replaced.
            if os.fstat(file.fileno()).st_nlink:
                yield _read(file.read())
                path.unlink()
                path.with_suffix(".new").unlink(missing_ok=True)


def _read(lines: bytes) -> dict[str, Record]:
    records = {}
    for line in lines.split(b"\n"):
        with contextlib.suppress(ValueError):
            call_id, key, text = _decode(line)
            records[call_id] = Record(key, text.encode())
    return {call_id: record for call_id, record in records.items() if record.lines}


def _line(call_id: str, record: Record) -> bytes:
    # The break comes first, so that a line torn by a full disk does not spoil the next.
    return b"\n" + _encode((call_id, record.key, record.lines.decode()))


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
