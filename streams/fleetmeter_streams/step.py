"""The batch step, which the Faust worker, the embedded runner and the commands all call.

1. Decode and check the records.
2. Deduplicate and price them against the newest snapshot, and write their files. A crash here leaves only files that
   no commit names, which maintenance deletes; the records are read again.
3. Commit the files together with the positions. A crash after this finds the records behind the position.
4. Replace fleetmeter.duckdb. A crash before this leaves it one commit behind until the next `tend` or command.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain

import pyarrow as pa

from fleetmeter_core.events.traffic import SERVED_CALL_LEAD_MAX
from fleetmeter_core.records import Chunk
from fleetmeter_core.settings import Settings
from fleetmeter_streams.commit import Locate, PendingBatch, Result, Sender
from fleetmeter_streams.maintenance import Maintenance
from fleetmeter_streams.notices import Notices
from fleetmeter_streams.rejects import Reject
from fleetmeter_warehouse.catalog import Catalog
from fleetmeter_warehouse.ledger import Conflict, Ledger, Snapshot

__all__ = ["BATCH_BYTES_MAX", "GAP_REASON", "Reject", "Result", "StalePosition", "Step"]

BATCH_BYTES_MAX = 64 * 2**20
GAP_REASON = "records were lost"

# While batches come this full there is a backlog, and all that can wait does.
_BACKLOG_BYTES = BATCH_BYTES_MAX // 8
_BACKLOG_MEMORY_S = 3
_FREED_PAGES_KEPT_MS = 10_000
_CATALOG_INTERVAL_IN_BACKLOG_S = 10


class StalePosition(Exception):
    """The ledger is not where a chunk starts: another worker has read that log since. Nothing was committed."""


class Step:
    def __init__(self, settings: Settings) -> None:
        if "jemalloc" in pa.supported_memory_backends():
            # With the default pool, a sixth of the CPU time goes to the kernel clearing pages for each batch anew.
            pa.jemalloc_set_decay_ms(_FREED_PAGES_KEPT_MS)
            pa.set_memory_pool(pa.jemalloc_memory_pool())
        self.ledger = Ledger(settings)
        self._aimd = settings.aimd
        self._catalog = Catalog(self.ledger)
        self._maintenance = Maintenance(self.ledger)
        self._notices = Notices()
        self._backlog_until = 0.0
        self._published_at = time.monotonic()

    def apply(self, chunks: Sequence[Chunk]) -> Result:
        """Commit chunks with their positions. Those of one log must follow each other."""
        record_starts = list(accumulate((len(chunk.records) for chunk in chunks), initial=0))

        def locate(record: int, line: int) -> str:
            index = bisect_right(record_starts, record) - 1
            return f"{chunks[index].log} at {chunks[index].offsets[record - record_starts[index]]}, line {line}"

        gaps = [Reject(f"{GAP_REASON}: {chunk.gap}", f"{chunk.log} at {chunk.start}") for chunk in chunks if chunk.gap]
        records = list(chain.from_iterable(chunk.records for chunk in chunks))
        result = self._commit(records, Sender(locate, gaps, call_lead_max=SERVED_CALL_LEAD_MAX), chunks)
        self._notices.log(result)
        return result

    def store(
        self,
        records: Sequence[bytes],
        origin: str | Locate,
        *,
        rejects: Sequence[Reject] = (),
        is_known: Callable[[Reject], bool] | None = None,
        dry_run: bool = False,
    ) -> Result:
        """Commit records that come from no log. After a run of large batches, call `settle`."""
        locate = origin if callable(origin) else lambda record, line: f"{origin}, line {line}"
        sender = Sender(locate, rejects, is_known)
        if dry_run:
            return PendingBatch(records, sender, self._aimd).preview(self.ledger.snapshot())
        return self._commit(records, sender, ())

    def tend(self) -> bool:
        """Do a piece of the maintenance that is due, and say whether there was any."""
        worked = self._maintenance.work(urgent_only=time.monotonic() < self._backlog_until)
        self._publish_if_due()
        return worked

    def publish(self) -> None:
        """Bring fleetmeter.duckdb up to date now, even in a backlog."""
        self._catalog.publish()
        self._published_at = time.monotonic()

    def settle(self) -> None:
        """Do all that a backlog put off."""
        self._backlog_until = 0
        while self.tend():
            pass

    def _commit(self, records: Sequence[bytes], sender: Sender, chunks: Sequence[Chunk]) -> Result:
        pending = PendingBatch(records, sender, self._aimd)
        while True:
            snapshot = self.ledger.snapshot()
            positions = _positions_after(snapshot, chunks)
            change, result = pending.prepare(snapshot)
            change.positions = positions
            change.checksums = {chunk.log: chunk.checksum for chunk in chunks if chunk.checksum is not None}
            with suppress(Conflict):
                if change.added or change.removed or change.positions:
                    self.ledger.commit(snapshot, change)
                break
        if sum(map(len, records)) >= _BACKLOG_BYTES:
            self._backlog_until = time.monotonic() + _BACKLOG_MEMORY_S
        self._publish_if_due()
        return result

    def _publish_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._backlog_until or now >= self._published_at + _CATALOG_INTERVAL_IN_BACKLOG_S:
            self.publish()


def _positions_after(snapshot: Snapshot, chunks: Sequence[Chunk]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for chunk in chunks:
        expected = positions.get(chunk.log, snapshot.position(chunk.log))
        if expected not in (None, chunk.start):
            raise StalePosition(f"{chunk.log} was read from {chunk.start}, but the ledger is at {expected}")
        positions[chunk.log] = chunk.end
    return positions
