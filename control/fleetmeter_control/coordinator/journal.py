"""Reservations and settled calls in the shared state, so that a takeover forgets no money that the ledger lacks.

The journal is a base, which has every entry, and the segments of changes after it. On disk a change is appended before
it takes effect. S3 cannot append, so there changes are saved twice a second, and proxies repeat the latest ones.
"""

import contextlib
from collections.abc import Callable, Mapping
from datetime import datetime

import msgspec

from fleetmeter_core.coordination import Reservation
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.traffic import Call
from fleetmeter_warehouse.shared_state import SharedState

# A takeover reads each segment, so after this many, or this many outdated lines, a new base is written.
SEGMENTS_MAX = 16
OUTDATED_LINES_MAX = 10_000

_FOLDER = "journal"
_BASE = ".base"


class OpenReservation(msgspec.Struct, tag="reservation", frozen=True):
    reservation: Reservation
    # The proxy that must settle it, if that is known and has not been stopped or replaced.
    proxy: str | None
    granted_at: datetime


type Entry = OpenReservation | Call

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(tuple[str, OpenReservation | Call | None]).decode


def read_journal(state: SharedState) -> dict[str, Entry]:
    """Each reservation by its id. Its call takes its place when it is settled, and goes when the ledger has it."""
    while True:
        names = state.names(_FOLDER)
        base = max((index for index, name in enumerate(names) if name.endswith(_BASE)), default=0)
        segments = [state.read(name) for name in names[base:]]
        # Otherwise a new base has replaced them meanwhile.
        if None not in segments:
            break
    entries: dict[str, Entry | None] = {}
    for line in b"".join(filter(None, segments)).split(b"\n"):
        with contextlib.suppress(ValueError):
            reservation_id, entries[reservation_id] = _decode(line)
    return {reservation_id: entry for reservation_id, entry in entries.items() if entry}


class ReservationJournal:
    """One term's writer. Without `state` it stores nothing."""

    def __init__(self, entries: dict[str, Entry], state: SharedState | None = None, term: int = 0) -> None:
        self.entries = entries
        self._state, self._term = state, term
        self._unsaved: list[bytes] = []
        self._number = self._segments = self._lines = 0
        self._needs_base = True

    def write(self, changes: Mapping[str, Entry | None]) -> None:
        """Store each entry under its reservation's id, or with None remove what is there."""
        if changes and self._state:
            if self._state.can_append:
                self._state.append(self._name(), _lines(changes))
            else:
                self._unsaved.append(_lines(changes))
            self._lines += len(changes)
        for reservation_id, entry in changes.items():
            if entry:
                self.entries[reservation_id] = entry
            else:
                self.entries.pop(reservation_id, None)

    def saver(self) -> Callable[[], None] | None:
        """What a thread must call to bring the stored journal up to now, if anything. One runs at a time."""
        is_long = self._segments >= SEGMENTS_MAX or self._lines > len(self.entries) + OUTDATED_LINES_MAX
        if (state := self._state) is None or not (self._needs_base or is_long or self._unsaved):
            return None
        base = dict(self.entries) if self._needs_base or is_long else None
        self._number += 1
        name = self._name() if base is None else self._name() + _BASE
        self._number += 1
        changes, self._unsaved = self._unsaved, []
        self._segments, self._lines = (self._segments + 1, self._lines) if base is None else (0, 0)
        # Should the saving fail, only a base makes up for the changes that it took.
        self._needs_base = True

        def save() -> None:
            state.write(name, b"".join(changes) if base is None else _lines(base))
            self._needs_base = False
            if base is not None:
                with contextlib.suppress(FleetmeterError):
                    for old in state.names(_FOLDER):
                        if old < name:
                            state.delete(old)

        return save

    def _name(self) -> str:
        # By its term, what a deposed coordinator still writes comes before its successor's base, and is never read.
        return f"{_FOLDER}/{self._term:010d}-{self._number:010d}"


def _lines(entries: Mapping[str, Entry | None]) -> bytes:
    # The break comes first, so that a line torn by a full disk does not spoil the next.
    return b"".join([b"\n" + _encode(entry) for entry in entries.items()])
