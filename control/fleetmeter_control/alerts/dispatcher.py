"""The open alerts and each receiver's outbox, for one term of a coordinator.

A notice is saved before it is sent, and crossed off after. A process that is killed between the receiver's answer and
that second save sends it again, with the same `webhook-id`.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import msgspec

from fleetmeter_control.alerts.delivery import NOTICES_PER_MESSAGE, deliver
from fleetmeter_control.alerts.files import ALERTS_FILE, SavedAlerts, read_endpoint
from fleetmeter_control.alerts.receivers import receivers_in
from fleetmeter_core.alerts.alert import AlertKind, Symptom
from fleetmeter_core.alerts.outbox import Outbox
from fleetmeter_core.alerts.tracker import Notice, Tracker, without_forgotten
from fleetmeter_core.erasure import Forgotten
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.receivers import Receiver
from fleetmeter_core.text import counted
from fleetmeter_streams.forget import forgotten_in
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.ledger.storage import Storage
from fleetmeter_warehouse.shared_state import SharedState

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, storage: Storage, state: SharedState, saved: SavedAlerts, is_leading: Callable[[], bool]
    ) -> None:
        self._storage, self._state, self.is_leading = storage, state, is_leading
        self.tracker, self._outboxes = Tracker(saved.open), saved.outboxes
        self._receivers: dict[str, Receiver] = {}
        self._forgotten = Forgotten(())
        self._saved, self._saving, self._cannot_save = msgspec.json.encode(saved), asyncio.Lock(), False

    def follow(self, snapshot: Snapshot, now: datetime) -> None:
        """Take in who receives and who is forgotten. A new receiver is told of the alerts that are open."""
        if (forgotten := forgotten_in(snapshot)).checksum != self._forgotten.checksum:
            self._forgotten = forgotten
            self.tracker.forget(forgotten)
            for outbox in self._outboxes.values():
                outbox.waiting = [Notice(n.event, n.at, without_forgotten(n.alert, forgotten)) for n in outbox.waiting]
        self._receivers = receivers_in(snapshot)
        for id_ in self._receivers.keys() - self._outboxes.keys():
            self._outboxes[id_] = Outbox([Notice("started", now, alert) for alert in self.tracker.open.values()])
        self._outboxes = {id_: self._outboxes[id_] for id_ in self._receivers}
        for id_, outbox in self._outboxes.items():
            if dropped := outbox.drop_stale(now):
                log.warning("Receiver %s will never get %s, which waited too long.", id_, counted(dropped, "message"))

    def observe(self, kinds: Sequence[AlertKind], symptoms: Iterable[Symptom], now: datetime) -> None:
        notices = self.tracker.observe(kinds, symptoms, now)
        for outbox in self._outboxes.values():
            outbox.waiting += notices

    def receivers_due(self, now: datetime) -> list[str]:
        return [id_ for id_, outbox in self._outboxes.items() if outbox.is_due(now)]

    async def send(self, id_: str, clock: Callable[[], datetime]) -> None:
        """In order, until none is due."""
        while id_ in self.receivers_due(clock()):
            outbox, format = self._outboxes[id_], self._receivers[id_].format
            due = outbox.waiting[: NOTICES_PER_MESSAGE[format]]
            endpoint = await asyncio.to_thread(read_endpoint, self._storage, id_)
            await self.save()
            if not self.is_leading():
                return
            failure = await deliver(endpoint, format, due)
            if failure and failure.text != outbox.failure:
                log.warning("Receiver %s did not take an alert, which will be sent again. %s", id_, failure.text)
            outbox.record(due, failure, clock())
            await self.save()

    async def save(self) -> None:
        """Alerts go out even if this fails, since a full disk is just what they must tell of."""
        async with self._saving:
            content = msgspec.json.encode(SavedAlerts(list(self.tracker.open.values()), self._outboxes))
            if content != self._saved and self.is_leading():
                try:
                    await asyncio.to_thread(self._state.write, ALERTS_FILE, content)
                    self._saved, self._cannot_save = content, False
                except FleetmeterError as error:
                    if not self._cannot_save:
                        log.error("Alerts are not saved, so a restart may send them again. %s", error)
                    self._cannot_save = True
