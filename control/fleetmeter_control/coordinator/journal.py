"""Reservations and settled calls on disk, so that a crash forgets no money that the ledger has yet to hear of."""

import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from fleetmeter_core.coordination import Reservation
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.traffic import Call

_decode_reservation = msgspec.json.Decoder(Reservation).decode
_decode_call = msgspec.json.Decoder(Call).decode


class ReservationJournal:
    """One row for each reservation. Its call takes its place when it is settled, and goes when the ledger has it."""

    def __init__(self, path: Path | None) -> None:
        try:
            self._database = sqlite3.connect(path or ":memory:")
            # A commit then survives the process without waiting for the disk. A power cut can lose the last ones,
            # whose calls still reach the balance through the ledger.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS holds (id TEXT PRIMARY KEY, settled INTEGER, body BLOB) WITHOUT ROWID"
            )
        except sqlite3.Error as error:
            raise FleetmeterError(f"Cannot open the budget journal {path}: {error}.") from error

    def entries(self) -> Iterator[tuple[str, Reservation | Call]]:
        for reservation_id, settled, body in self._database.execute("SELECT id, settled, body FROM holds").fetchall():
            yield reservation_id, _decode_call(body) if settled else _decode_reservation(body)

    def write(self, entries: Mapping[str, Reservation | Call | None]) -> None:
        """Store each entry under its reservation's id, or with None remove what is there."""
        if not entries:
            return
        kept = [(id, type(entry) is Call, msgspec.json.encode(entry)) for id, entry in entries.items() if entry]
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO holds VALUES (?, ?, ?)", kept)
            database.executemany("DELETE FROM holds WHERE id = ?", [(id,) for id, it in entries.items() if not it])

    def close(self) -> None:
        self._database.close()
