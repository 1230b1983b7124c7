"""Notes when each key uses the API, without making a request wait."""

import contextlib
import math
import threading
from time import monotonic

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.keys import note_use

NOTE_INTERVAL_S = 600


class KeyUses:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._noted_at: dict[str, float] = {}

    def note(self, key_id: str) -> None:
        if monotonic() - self._noted_at.get(key_id, -math.inf) >= NOTE_INTERVAL_S:
            self._noted_at[key_id] = monotonic()
            threading.Thread(target=self._write, args=[key_id], name="key use").start()

    def _write(self, key_id: str) -> None:
        # An API may serve a ledger that it cannot write.
        with contextlib.suppress(FleetmeterError):
            note_use(self._ledger.storage, key_id)
