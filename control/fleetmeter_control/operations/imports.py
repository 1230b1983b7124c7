"""Running an import against the ledger, and undoing one."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import msgspec
import pyarrow.compute as pc

from fleetmeter_control.import_summary import ImportSummary, column_notes, summary_lines
from fleetmeter_control.operation import operation
from fleetmeter_control.operations.overlap import find_overlap
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_control.upload import Upload
from fleetmeter_core.errors import Conflict, NotFound
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.imports import Import, Void
from fleetmeter_producers.imports.cache_counts import CacheCounts
from fleetmeter_producers.imports.events import event_shipments, holds_events
from fleetmeter_producers.imports.fields import Layout
from fleetmeter_producers.imports.prefetch import read_ahead
from fleetmeter_producers.imports.shipment import Shipment
from fleetmeter_producers.imports.source import FAULTS_MAX, Lines, Source
from fleetmeter_producers.imports.usage import Staged, UsageLog
from fleetmeter_streams.maintenance import Maintenance
from fleetmeter_streams.rejects import known_fields
from fleetmeter_streams.step import BATCH_BYTES_MAX, Reject, Sender
from fleetmeter_warehouse.ledger import Ledger, Snapshot

_IMPORTS_LISTED_MAX = 10
_IMPORT_ID = re.compile(r',"import_id":"[^"]*"')


class Imported(msgspec.Struct):
    import_id: str
    stored: int
    repeated: int
    rejected: int
    left_out: Annotated[int, doc("Rows of a provider's export that would count calls twice")]
    notes: Annotated[list[str], doc("The same in words, with the lines at fault")]


class ImportUndone(msgspec.Struct):
    import_id: str
    calls: int
    cost_change: Annotated[Decimal | None, doc("Null in a dry run")]


@operation("POST /v1/imports", dry_runs=True)
def import_calls(
    writer: LedgerWriter,
    *,
    file: Upload,
    cache: Annotated[CacheCounts, doc("Whether the input counts hold the cache counts")] | None = None,
    on_top: Annotated[bool, doc("Store a provider's rows also where calls are metered already")] = False,
) -> Imported:
    """Store the calls in a usage log.

    The same file again, or a longer copy, doubles nothing. Times that name no zone are in `tz`, by default UTC.
    """
    billing = writer.billing
    job = FileImport(file.source, file.layout(billing, "UTC"), cache, on_top)
    summary = job.run(writer, writer.progress)
    writer.progress("Compacting", 1)
    notes = [*summary_lines(summary, writer.dry_run), *column_notes(job.log)]
    if job.log and job.log.times_lack_zone and file.tz is None and (zone := billing.timezone) != "UTC":
        notes.append(
            f"Its times name no zone, and were taken as UTC. If they are local, undo this and give --tz {zone}."
        )
    repeated, left_out = int(summary.is_repeated.sum()), len(summary.overlap.lines)
    return Imported(summary.import_id, summary.stored, repeated, len(summary.rejected), left_out, notes)


@operation("DELETE /v1/imports/{id:path}", dry_runs=True)
def undo_import(writer: LedgerWriter, *, id: Name) -> ImportUndone:
    """Take an import's calls out of the books."""
    standing = _calls_by_import(writer.snapshot)
    return _void(writer, id, standing, [id] if id in standing else [])


@operation("POST /v1/imports/undo", dry_runs=True)
def undo_import_of_file(writer: LedgerWriter, *, file: Upload) -> ImportUndone:
    """Take the calls that came from this file out of the books."""
    standing, digest = _calls_by_import(writer.snapshot), _file_digest(file.path)
    matches = [import_id for import_id in standing if import_id.startswith(f"{digest}-")]
    exact = f"{digest}-{_layout_digest(file.source, file.layout(writer.snapshot.billing, 'UTC'))}-"
    return _void(writer, file.path.name, standing, [id_ for id_ in matches if id_.startswith(exact)] or matches)


class FileImport:
    def __init__(self, source: Source, layout: Layout, cache: CacheCounts | None = None, on_top: bool = False) -> None:
        """`on_top` stores an export's rows also where the books have other calls for their time and model."""
        self._source, self._layout, self._on_top = source, layout, on_top
        self.log = None if holds_events(source) else UsageLog(source, layout, cache)
        if self.log is None and (layout.mapped or layout.constants):
            raise source.refusal("it holds Fleetmeter's own events, which take no --map or --set.")

    def run(self, writer: LedgerWriter, progress: Callable[[str, float], None]) -> ImportSummary:
        snapshot, dry_run = writer.snapshot, writer.dry_run
        summary = ImportSummary(_next_id(snapshot, f"{self._digest}-{_layout_digest(self._source, self._layout)}"))
        earlier = self._earlier_rejects(snapshot)

        def screen(staged: Staged) -> Lines:
            if self.log and self.log.export:
                summary.overlap = find_overlap(snapshot, staged, self._source.saved_at, on_top=self._on_top)
            return summary.overlap.lines

        if self.log is None:
            shipments = event_shipments(self._source, summary.import_id, BATCH_BYTES_MAX)
        else:
            shipments = self.log.shipments(summary.import_id, BATCH_BYTES_MAX, partial(progress, "Reading"), screen)
        with _compacting_meanwhile(writer.ledger) as compact:
            for shipment in read_ahead(shipments):
                self._store(writer, shipment, summary, earlier)
                progress("Checking" if dry_run else "Storing", shipment.share_done)
                if summary.stored and not dry_run:
                    self._note_in_audit(writer, summary.import_id)
                    compact()
        return summary

    @cached_property
    def _digest(self) -> str:
        return _file_digest(self._source.path)

    def _store(self, writer: LedgerWriter, shipment: Shipment, summary: ImportSummary, earlier: set[Reject]) -> None:
        starts = list(accumulate((record.lines.count(b"\n") for record in shipment.records), initial=0))
        place = f"{self._source.path.name} ({self._digest}), line"
        own = [
            Reject(why, f"{place} {line}", known_fields(cells) if cells else None)
            for line, why, cells in shipment.faults
        ]
        sender = Sender(
            lambda record, line: f"{place} {shipment.lines[starts[record] + line - 1]}",
            rejects=own,
            is_known=lambda reject: _by_line(reject) in earlier,
            is_import=True,
        )
        result = writer.store_records(shipment.records, sender)
        summary.stored += result.stored
        summary.repriced_calls += result.repriced_calls
        summary.note_repeats(shipment.lines[result.repeated_lines])
        for reject in result.rejects:
            (summary.unlabelled if reject.partial else summary.rejected).setdefault(
                int(_by_line(reject).origin), reject.reason
            )
        if len(summary.rejected) > FAULTS_MAX and shipment.share_done < 1:
            line = min(summary.rejected)
            kept = f" The {summary.stored:,} rows stored so far are import {summary.import_id}." * (not writer.dry_run)
            raise self._source.refusal(
                f"stopped after {FAULTS_MAX:,} rejects. Line {line}: {summary.rejected[line]}.{kept}"
            )

    def _note_in_audit(self, writer: LedgerWriter, import_id: str) -> None:
        if all(known.id != import_id for known in writer.snapshot.controls(Import)):
            name = self._source.path.name.encode(errors="replace").decode()
            writer.store_changes([Import(id=import_id, import_id=import_id, file=name)])

    def _earlier_rejects(self, snapshot: Snapshot) -> set[Reject]:
        """Those of this file under any name, and of a shorter copy under this name."""
        found = set()
        for file in snapshot.files("reject"):
            rows = snapshot.store.read(file, ["reason", "origin", "fields"])
            same_name = pc.starts_with(rows["origin"], f"{self._source.path.name} (")
            ours = rows.filter(pc.or_(same_name, pc.match_substring(rows["origin"], f"({self._digest})")))
            found |= {_by_line(Reject(**row)) for row in ours.to_pylist()}
        return found


def _void(writer: LedgerWriter, name: str, standing: dict[str, int], matches: list[str]) -> ImportUndone:
    if len(matches) != 1:
        listed = [f"{id_} ({standing[id_]:,} calls)" for id_ in (matches or list(standing))[-_IMPORTS_LISTED_MAX:]]
        problem = (
            f"{name} was imported in several ways" if matches else f"No stored call comes from {name} as it is now"
        )
        advice = f" Give --undo one of these ids: {', '.join(listed)}." * bool(listed)
        raise (Conflict if matches else NotFound)(f"{problem}.{advice}")
    [import_id] = matches
    if writer.dry_run:
        return ImportUndone(import_id, standing[import_id], None)
    result = writer.store_changes([Void(import_id=import_id)])
    return ImportUndone(import_id, result.voided_calls, result.cost_change)


def _calls_by_import(snapshot: Snapshot) -> dict[str, int]:
    """Those that were written last come last."""
    counts: dict[str, int] = {}
    for file in sorted(snapshot.files("call"), key=lambda file: file.written_at_ms):
        for entry in snapshot.store.read(file, ["import_id"])[0].drop_null().value_counts().to_pylist():
            counts[entry["values"]] = counts.pop(entry["values"], 0) + entry["counts"]
    return counts


def _next_id(snapshot: Snapshot, stem: str) -> str:
    """The same for the same file read the same way, so that an import that was stopped goes on as one, until undone."""
    voided = {void.import_id for void in snapshot.controls(Void)}
    return next(id_ for attempt in range(1, len(voided) + 2) if (id_ := f"{stem}-{attempt}") not in voided)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _layout_digest(source: Source, layout: Layout) -> str:
    given = layout.conventions
    choices = (sorted(layout.mapped.items()), sorted(layout.constants.items()), source.sheet, source.encoding)
    text = repr((*choices, given.zone.key, given.time_format, given.decimal_mark))
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def _by_line(reject: Reject) -> Reject:
    """With only its line as its origin, and without the import's id, which a longer copy does not share."""
    fields = reject.fields and _IMPORT_ID.sub("", reject.fields)
    return Reject(reject.reason, reject.origin.rpartition(" ")[2], fields)


@contextlib.contextmanager
def _compacting_meanwhile(ledger: Ledger) -> Iterator[Callable[[], None]]:
    """Gives a way to start a round of compaction on another core, unless one is under way."""
    maintenance = Maintenance(ledger)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(bool)

        def compact() -> None:
            nonlocal running
            if running.done():
                running.result()
                running = pool.submit(maintenance.work)

        yield compact
    running.result()
