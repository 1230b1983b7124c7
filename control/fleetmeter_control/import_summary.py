"""What an import did with each row of its file, and how to tell a person."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fleetmeter_control.operations.overlap import Overlap
from fleetmeter_core.text import counted
from fleetmeter_producers.imports.source import Lines
from fleetmeter_producers.imports.usage import UsageLog
from fleetmeter_warehouse.columns import Flags

_LISTED_MAX = 10


@dataclass
class ImportSummary:
    import_id: str
    stored: int = 0
    repriced_calls: int = 0
    # By line of the file.
    is_repeated: Flags = field(default_factory=lambda: np.zeros(0, bool))
    rejected: dict[int, str] = field(default_factory=dict)
    # The rows that were taken without a label that could not be used.
    unlabelled: dict[int, str] = field(default_factory=dict)
    overlap: Overlap = field(default_factory=Overlap)

    def note_repeats(self, lines: Lines) -> None:
        if (shortfall := int(lines.max(initial=0)) + 1 - len(self.is_repeated)) > 0:
            self.is_repeated = np.pad(self.is_repeated, (0, shortfall))
        self.is_repeated[lines] = True


def summary_lines(summary: ImportSummary, dry_run: bool) -> Iterator[str]:
    repeated, rejected = int(summary.is_repeated.sum()), len(summary.rejected)
    counts = (
        f"{summary.stored:,} {'would be stored' if dry_run else 'stored'}, {repeated:,} repeated, {rejected:,} rejected"
    )
    left_out = len(summary.overlap.lines)
    counts += f", {left_out:,} left out" * bool(left_out)
    yield f"{counted(summary.stored + repeated + rejected + left_out, 'row')}: {counts}."
    if len(covered := summary.overlap.covered):
        yield (
            f"Left out line{'s' * (len(covered) > 1)} {_runs(np.bincount(covered) > 0)}: the books have calls of that "
            f"model and time already, from {', '.join(sorted(summary.overlap.providers))}. `fleetmeter reconcile` "
            "compares the two. If these are other calls, give --on-top."
        )
    if unfinished := len(summary.overlap.unfinished):
        yield f"Left out {counted(unfinished, 'row')} whose time was not over yet. Import a later download."
    if repeated:
        yield f"Repeated, and counted once: line{'s' * (repeated > 1)} {_runs(summary.is_repeated)}."
    for line in sorted(summary.rejected)[:_LISTED_MAX]:
        yield f"Rejected line {line}: {summary.rejected[line]}."
    if rejected > _LISTED_MAX:
        listing = "" if dry_run else """: fleetmeter sql "SELECT origin, reason FROM rejects\""""
        yield f"{rejected - _LISTED_MAX:,} more were rejected{listing}"
    if summary.unlabelled:
        line = min(summary.unlabelled)
        yield f"{counted(len(summary.unlabelled), 'row')} lost a label. Line {line}: {summary.unlabelled[line]}."
    if summary.repriced_calls:
        yield f"Its prices changed the cost of {counted(summary.repriced_calls, 'earlier call')}."


def _runs(is_marked: Flags) -> str:
    """Such as `2-40, 45`."""
    edges = np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in edges[:_LISTED_MAX].tolist()]
    return ", ".join(runs) + " and more" * (len(edges) > _LISTED_MAX)


def column_notes(log: UsageLog | None) -> Iterator[str]:
    if log and log.export:
        yield f"Read as {log.export.title}." + f" It has its own {', '.join(log.overruled)}." * bool(log.overruled)
    if log and log.unread_columns:
        more = "..." * (len(log.unread_columns) > 2 * _LISTED_MAX)
        yield f"Columns left out: {', '.join(log.unread_columns[: 2 * _LISTED_MAX])}{more}."
    yield from log.cache_notes if log else ()
    for name, (count, line, fault) in log.dropped_cells.items() if log else ():
        yield f"{counted(count, 'row')} went without {name}. Line {line}: {fault}."
    if log and not log.has_counts:
        yield "No column gave tokens. If one holds them, name it: --map input_tokens=COLUMN --map output_tokens=COLUMN."
