"""Rewrites files without some of their labels, for erasure and retention.

No such label bears on a summary or on a call's share of GPU time, so those are carried over, not worked out again.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from fleetmeter_streams.restate import FILES_AT_ONCE
from fleetmeter_warehouse.gpu.stored import costed_days
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import Change, Conflict, DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import new_name

# A file's rows as they are to be, or None if it may stay as it is.
Redact = Callable[[Snapshot, DataFile], pa.Table | None]


class Redaction:
    """After a conflict, only the files that it has not seen cost anything."""

    def __init__(self, redact: Redact) -> None:
        self._redact = redact
        # Each file that it has seen, and what takes its place: first its copy, and then that one's summaries.
        self._successors: dict[DataFile, list[DataFile]] = {}

    def commit(self, ledger: Ledger, choose: Callable[[Snapshot], Sequence[DataFile]]) -> bool:
        """Replace the chosen files, and say whether any had to be."""
        while True:
            chosen = choose(snapshot := ledger.snapshot())
            self._rewrite(snapshot, {file: file.note for file in chosen if file.kind != "gpu_split"})
            notes = {file: file.note for file in chosen if file.kind == "gpu_split"}
            self._rewrite(snapshot, notes | dict(self._split_digests(snapshot)))
            replaced = [file for file, new in self._successors.items() if new and snapshot.holds(file)]
            if not replaced:
                return False
            added = [new for file in replaced for new in self._successors[file]]
            removed = [old for file in replaced for old in _with_summaries(snapshot, file)]
            with suppress(Conflict):
                ledger.commit(snapshot, Change(added, removed))
                return True

    def _rewrite(self, snapshot: Snapshot, notes: dict[DataFile, str]) -> None:
        unseen = {file: note for file, note in notes.items() if file not in self._successors}
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            copies = threads.map(partial(self._copy, snapshot), unseen, unseen.values())
            self._successors.update(zip(unseen, copies, strict=True))

    def _copy(self, snapshot: Snapshot, file: DataFile, note: str) -> list[DataFile]:
        rows = self._redact(snapshot, file)
        if rows is None and note == file.note:
            return []
        name, store = new_name(compacted=file.compacted, note=note), snapshot.store
        own = store.copy(file, name) if rows is None else store.write_file(all_kinds()[file.kind], file.day, name, rows)
        return [own, *(store.copy(summary, name) for summary in _with_summaries(snapshot, file)[1:])]

    def _split_digests(self, snapshot: Snapshot) -> Iterator[tuple[DataFile, str]]:
        """Each true file of the split, and the digest that keeps it so once its calls are in their new files."""
        unseen = by_day(file for file in snapshot.files("gpu_split") if file not in self._successors)
        for day in costed_days(snapshot):
            if day.day in unseen and any(map(self._successors.get, day.files)):
                for stretch in (day, *day.hours()):
                    if file := stretch.file_among(unseen[day.day]):
                        sources = [(self._successors.get(source) or [source])[0] for source in stretch.files]
                        yield file, replace(stretch, files=sources).digest


def _with_summaries(snapshot: Snapshot, file: DataFile) -> list[DataFile]:
    return snapshot.with_summaries(file) if file.kind == "call" else [file]
