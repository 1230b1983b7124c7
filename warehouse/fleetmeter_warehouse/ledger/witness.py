"""DATA/witness: what a data folder remembers of its ledger, outside of it.

An older copy that is put in the ledger's place knows nothing of what came after it. From here it gets the changes that
must never be undone, and its operator learns that it went back.
"""

import contextlib
import hashlib
import os
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fleetmeter_core.events.admission import Key, KeyRevocation
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_core.events.fields import type_name
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.events.imports import Import
from fleetmeter_transport.disk import flush, replace_durably
lazy from fleetmeter_warehouse.summed import call_count

if TYPE_CHECKING:
    from fleetmeter_warehouse.ledger.snapshot import Snapshot

# The changes that outlast a restore.
LASTING_TYPES: tuple[type[ControlEvent], ...] = (KeyRevocation, Erasure)


class Sighting(msgspec.Struct, frozen=True):
    """A ledger as it was once seen."""

    # The id of its first billing record, which its backups share.
    books: str
    table_id: str
    version: int
    calls: int
    imports: int
    last_set_at: datetime

    @classmethod
    def of(cls, snapshot: Snapshot) -> Sighting:
        return cls(
            next((billing.id for billing in snapshot.controls(Billing)), str(snapshot.table_id)),
            str(snapshot.table_id),
            snapshot.version,
            call_count(snapshot),
            len(snapshot.controls(Import)),
            snapshot.all_controls.last_set_at,
        )

    def is_later_than(self, other: Sighting) -> bool:
        if self.table_id == other.table_id:
            return self.version > other.version
        return self.books == other.books and (self.calls > other.calls or self.last_set_at > other.last_set_at)


class Witness:
    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "witness"
        self._sighting_path = self._folder / "ledger.json"
        self._noted: Snapshot | None = None
        self._kept: set[bytes] = set()

    def last_sighting(self) -> Sighting | None:
        try:
            return msgspec.json.decode(self._sighting_path.read_bytes(), type=Sighting)
        except OSError, ValueError:
            return None

    def lasting[Control: ControlEvent](self, control_type: type[Control]) -> list[Control]:
        paths = self._folder.glob(f"{type_name(control_type)}-*.json")
        return [msgspec.json.decode(path.read_bytes(), type=control_type) for path in paths]

    def missing_from(self, snapshot: Snapshot) -> list[ControlEvent]:
        """The lasting changes that a snapshot lacks."""
        missing: list[Any] = []
        for control_type in LASTING_TYPES:
            if kept := self.lasting(control_type):
                stored = {event.id for event in snapshot.all_controls.of_type(control_type)}
                missing += (event for event in kept if event.id not in stored)
        # A new ledger in the same folder has none of the old one's keys.
        keys = {key.id for key in snapshot.controls(Key)} if missing else set()
        return [event for event in missing if not isinstance(event, KeyRevocation) or event.key_id in keys]

    def note(self, snapshot: Snapshot) -> None:
        if snapshot is self._noted:
            return
        if self._noted is None or self._noted.all_controls is not snapshot.all_controls:
            for event in (event for control_type in LASTING_TYPES for event in snapshot.controls(control_type)):
                self._keep(event)
        # Not flushed, since it is written with each commit. Losing it loses only a warning.
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f".{os.urandom(8).hex()}"
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(msgspec.json.encode(Sighting.of(snapshot)))
            draft.replace(self._sighting_path)
        self._noted = snapshot

    def _keep(self, event: ControlEvent) -> None:
        """A file for each, so that several processes need no lock."""
        path = self._folder / f"{type_name(type(event))}-{hashlib.sha256(event.id.encode()).hexdigest()[:32]}.json"
        # An erasure may have taken a name out of its reason.
        if (content := msgspec.json.encode(event)) not in self._kept:
            if not path.exists() or path.read_bytes() != content:
                replace_durably(path, content)
                flush(self._folder)
            self._kept.add(content)
