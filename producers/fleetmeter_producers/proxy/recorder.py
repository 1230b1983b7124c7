"""Sees to it that each call leaves one record in the spool, through a full disk and through a kill."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from fleetmeter_core.records import Record
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.journal import Journal, orphans
from fleetmeter_transport.spool import SpoolFull, SpoolWriter
from fleetmeter_transport.spool.layout import journal_folder

log = logging.getLogger(__name__)

_WITHDRAWN = Record("", b"")


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.spool = SpoolWriter(settings.spool_dir, node=settings.node)
        self._folder = journal_folder(settings.spool_dir)
        self._journal = Journal(self._folder)
        # For each call in flight, what gives its record as of now.
        self._open: dict[str, Callable[[], Record]] = {}
        # Final records that the spool could not take.
        self._unwritten: dict[str, Record] = {}
        self._recovered = False
        self._recover()

    def has_room(self) -> bool:
        return not self._unwritten and self.spool.has_room()

    def open(self, call_id: str, record: Record, as_of_now: Callable[[], Record]) -> bool:
        """Note a call that is under way. Return whether that is on disk."""
        self._open[call_id] = as_of_now
        return self._note(call_id, record)

    def withdraw(self, call_id: str) -> None:
        if self._open.pop(call_id, None):
            self._note(call_id, _WITHDRAWN)

    def record(self, call_id: str, record: Record) -> None:
        if self._open.pop(call_id, None):
            self._note(call_id, record)
        try:
            self.spool.append(*record)
        except SpoolFull as error:
            if not self._unwritten:
                log.error("%s New calls are refused until there is room.", error)
            self._unwritten[call_id] = record

    async def beat(self) -> None:
        """Bring the journal up to now. A killed proxy's calls end at its last beat."""
        self._recover()
        self._retry()
        if self._open or self._journal.unsynced:
            with contextlib.suppress(OSError):
                self._journal.renew({each: now() for each, now in self._open.items()} | self._unwritten)
                await asyncio.to_thread(self._journal.sync)

    def close(self) -> None:
        self._retry()
        if self._unwritten:
            log.error(
                "%d calls are not in the spool yet. The next start takes them from %s.",
                len(self._unwritten),
                self._folder,
            )
            with contextlib.suppress(OSError):
                self._journal.renew(self._unwritten)
        self.spool.close()
        self._journal.close(keep=bool(self._unwritten))

    def _note(self, call_id: str, record: Record) -> bool:
        try:
            self._journal.note(call_id, record)
        except OSError:
            return False
        return True

    def _retry(self) -> None:
        with contextlib.suppress(SpoolFull):
            for call_id, record in list(self._unwritten.items()):
                self.spool.append(*record)
                del self._unwritten[call_id]

    def _recover(self) -> None:
        if self._recovered:
            return
        with contextlib.suppress(SpoolFull):
            for records in orphans(self._folder):
                for record in records.values():
                    self.spool.append(*record)
                self.spool.sync()
            self._recovered = True
