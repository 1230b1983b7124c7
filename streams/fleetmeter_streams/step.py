"""The batch step, which the Faust worker, the embedded runner and the commands all call.

It runs each batch through the pipeline, and then replaces fleetmeter.duckdb. A crash between the two leaves that file
one commit behind until the next `tend` or command.
"""

import logging
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain

import pyarrow as pa

from fleetmeter_core.clock import Pulse
from fleetmeter_core.records import Chunk
from fleetmeter_core.settings import Settings
from fleetmeter_core.text import counted
from fleetmeter_streams.commit import StalePosition
from fleetmeter_streams.derived import Deriver
from fleetmeter_streams.erase import erase_in_ledger, erase_in_spool
from fleetmeter_streams.forget import despite_erasures, is_erasing
from fleetmeter_streams.maintenance import Maintenance
from fleetmeter_streams.notices import Notices
from fleetmeter_streams.pace import Pace
from fleetmeter_streams.pipeline import Pipeline, Result, Sender
from fleetmeter_streams.rejects import Reject
from fleetmeter_warehouse.catalog_file import Catalog
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.ledger.billing import check_billing
from fleetmeter_warehouse.ledger.home import claim_home
from fleetmeter_warehouse.ledger.migrations import migrate
from fleetmeter_warehouse.ledger.witness import Sighting, Witness
from fleetmeter_warehouse.memory import RELEASE_INTERVAL_S, release_free_memory

__all__ = ["BATCH_BYTES_MAX", "GAP_REASON", "TEND_WAIT_S", "Reject", "Result", "Sender", "StalePosition", "Step"]

BATCH_BYTES_MAX = 64 * 2**20
GAP_REASON = "records were lost"
# What a runner with a next batch to read gives `tend`.
TEND_WAIT_S = 0.2

# While batches come this full there is a backlog, and all that can wait does.
_BACKLOG_BYTES = BATCH_BYTES_MAX // 8
_BACKLOG_MEMORY_S = 3
_FREED_PAGES_KEPT_MS = 10_000
_CATALOG_INTERVAL_IN_BACKLOG_S = 10
_ERASURE_CHECK_INTERVAL_S = 60

log = logging.getLogger(__name__)


class Step:
    """It opens the ledger for writing, which migrates one of an earlier format."""

    def __init__(
        self, settings: Settings, *, dry_run: bool = False, any_billing: bool = False, ledger: Ledger | None = None
    ) -> None:
        if ledger is None and "jemalloc" in pa.supported_memory_backends():
            # With the default pool, a sixth of the CPU time goes to the kernel clearing pages for each batch anew.
            pa.jemalloc_set_decay_ms(_FREED_PAGES_KEPT_MS)
            pa.set_memory_pool(pa.jemalloc_memory_pool())
        self.pulse = Pulse()
        # Read before the ledger is, so that another process cannot have noted a later commit.
        seen = Witness(settings.data_dir).last_sighting()
        self.ledger = ledger or Ledger(settings)
        found = Sighting.of(self.ledger.snapshot()) if seen else None
        if not any_billing:
            check_billing(settings.billing, self.ledger.snapshot().billing)
        if not dry_run:
            migrate(self.ledger)
            if settings.kafka.servers:
                claim_home(self.ledger)
        self._aimd = settings.aimd
        self._catalog = Catalog(self.ledger)
        self._maintenance = Maintenance(self.ledger)
        self._deriver = Deriver(self.ledger, settings.ledger.detail_months)
        self._notices = Notices()
        self._spool_dir = settings.spool_dir
        self._saw_erasing = False
        self._backlog_until = self._erasure_due_at = 0.0
        self._release_due_at = time.monotonic() + RELEASE_INTERVAL_S
        self._published_at = time.monotonic()
        self.pace = Pace(on_kafka=bool(settings.kafka.servers))
        if seen and found and seen.is_later_than(found) and not dry_run:
            self._note_going_back(seen, found, on_kafka=bool(settings.kafka.servers))

    def apply(self, chunks: Sequence[Chunk]) -> Result:
        """Commit chunks with their positions. Those of one log must follow each other."""
        record_starts = list(accumulate((len(chunk.records) for chunk in chunks), initial=0))

        def locate(record: int, line: int) -> str:
            index = bisect_right(record_starts, record) - 1
            return f"{chunks[index].log} at {chunks[index].offsets[record - record_starts[index]]}, line {line}"

        gaps = [Reject(f"{GAP_REASON}: {chunk.gap}", f"{chunk.log} at {chunk.start}") for chunk in chunks if chunk.gap]
        records = list(chain.from_iterable(chunk.records for chunk in chunks))
        result = self.store(records, Sender(locate, gaps, chunks=chunks))
        self._notices.log(result)
        self.pace.note_batch(sum(map(len, records)))
        return result

    def store(self, records: Sequence[bytes], sender: Sender) -> Result:
        """Commit records. After a run of large batches, call `settle`."""
        self.pulse.beat()
        result = despite_erasures(self.ledger, partial(self._pipeline(records, sender).run, self.ledger))
        if sum(map(len, records)) >= _BACKLOG_BYTES:
            self._backlog_until = time.monotonic() + _BACKLOG_MEMORY_S
        self._publish_if_due()
        return result

    def preview(self, records: Sequence[bytes], sender: Sender) -> Result:
        """Say which of the records' events are new, repeated or rejected, and store nothing."""
        return self._pipeline(records, sender).preview(self.ledger.snapshot())

    def tend(self, wait_s: float | None = None) -> bool:
        """Do a piece of the maintenance that is due, and say whether there was any.

        Deriving that takes longer than `wait_s` goes on beside the next batches.
        """
        self.pulse.beat()
        in_backlog = time.monotonic() < self._backlog_until
        worked = despite_erasures(self.ledger, partial(self._maintenance.work, urgent_only=in_backlog))
        if time.monotonic() >= self._erasure_due_at:
            # Seeing it twice gives the command that began an erasure the time to finish it.
            was_erasing, self._saw_erasing = self._saw_erasing, is_erasing(self.ledger.snapshot())
            self.erase(in_ledger=was_erasing and self._saw_erasing)
            self._erasure_due_at = time.monotonic() + _ERASURE_CHECK_INTERVAL_S
        if not (worked or in_backlog):
            worked = self._deriver.work(wait_s)
        if not in_backlog and time.monotonic() >= self._release_due_at:
            release_free_memory()
            self._release_due_at = time.monotonic() + RELEASE_INTERVAL_S
        self._publish_if_due()
        return worked

    def erase(self, *, in_ledger: bool = True) -> None:
        """Take the forgotten users out of this folder's spool, and out of the ledger's files."""
        if in_ledger:
            despite_erasures(self.ledger, partial(erase_in_ledger, self.ledger, self.publish))
        erase_in_spool(self.ledger, self._spool_dir)

    def publish(self) -> None:
        """Bring fleetmeter.duckdb up to date now, even in a backlog."""
        self.ledger.witness.note(self.ledger.snapshot())
        self._catalog.publish()
        self._published_at = time.monotonic()

    def finish(self) -> bool:
        """Before a stop: bring the split of a few days and fleetmeter.duckdb up to date. Say if more may be left."""
        self.erase(in_ledger=is_erasing(self.ledger.snapshot()))
        worked = self._deriver.finish()
        self.publish()
        return worked

    def settle(self, *, split: bool = True) -> None:
        """Do all that a backlog put off. Without `split`, the split of GPU time stays as far behind as it is."""
        while self._maintenance.work() or (split and self._deriver.catch_up()):
            pass
        self._backlog_until = 0
        self.publish()

    def _pipeline(self, records: Sequence[bytes], sender: Sender) -> Pipeline:
        return Pipeline(records, sender, self._aimd, self.ledger.snapshot().all_controls.last_set_at)

    def _note_going_back(self, seen: Sighting, found: Sighting, *, on_kafka: bool) -> None:
        log.warning(
            "The ledger has gone back from %s to %s. Revoked keys stay revoked. Later calls are read again from %s, "
            "and `fleetmeter verify` shows any that are gone.%s",
            counted(seen.calls, "call"),
            f"{found.calls:,}",
            "Kafka" if on_kafka else "the spool",
            " Make later changes, such as prices and budgets, again." * (not on_kafka),
        )
        lost_imports = 0 if on_kafka else seen.imports - found.imports
        if lost_imports > 0:
            gap = Reject(
                f"{GAP_REASON}: the backup that was put back lacks {counted(lost_imports, 'import')}", "ledger"
            )
            self.store([], replace(Sender.named("ledger"), rejects=[gap]))
        self.publish()

    def _publish_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._backlog_until or now >= self._published_at + _CATALOG_INTERVAL_IN_BACKLOG_S:
            self.publish()
