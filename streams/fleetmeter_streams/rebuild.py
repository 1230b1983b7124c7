"""Derives costs and summaries again from the stored events. Workers and readers may go on meanwhile.

Caps stay, since they record what was in force, which depended on when each event arrived.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime

import pyarrow as pa

from fleetmeter_streams.observed import amendment_due, hours_observed
from fleetmeter_streams.restate import Restated, Restatement, Rules
from fleetmeter_streams.verify import stray_summaries
from fleetmeter_warehouse.ledger import Change, Conflict, DataFile, Ledger, Snapshot, by_day


def rebuild(ledger: Ledger) -> Iterator[Restated]:
    """One commit for each day, so that stopping halfway leaves whole books."""
    for day in by_day(ledger.snapshot().files("call")):
        yield _rebuild_day(ledger, day)
    for hour in hours_observed(ledger.snapshot()):
        _rebuild_observed(ledger, hour)
    _rebuild_the_rest(ledger)


def _rebuild_day(ledger: Ledger, day: date) -> Restated:
    restatement = None
    while True:
        snapshot = ledger.snapshot()
        rules = Rules(snapshot)
        if restatement is None or restatement.rules.key != rules.key:
            restatement = Restatement(rules, even_if_unchanged=True)
        restated = restatement.of(snapshot, by_day(snapshot.files("call")).get(day, []))
        with suppress(Conflict):
            ledger.commit(snapshot, Change(restated.added, restated.removed))
            return restated


def _rebuild_observed(ledger: Ledger, hour: datetime) -> None:
    while amendment := amendment_due(snapshot := ledger.snapshot(), hour):
        amendment.add_to(change := Change(), snapshot, Rules(snapshot))
        with suppress(Conflict):
            ledger.commit(snapshot, change)
            return


def _rebuild_the_rest(ledger: Ledger) -> None:
    while True:
        snapshot = ledger.snapshot()
        lost_caps = [file for file in snapshot.files("cap") if not _is_readable(snapshot, file)]
        # The split of GPU time is made again from the new files of calls.
        removed = [*lost_caps, *snapshot.files("gpu_split"), *stray_summaries(snapshot)]
        with suppress(Conflict):
            ledger.commit(snapshot, Change([], removed))
            return


def _is_readable(snapshot: Snapshot, file: DataFile) -> bool:
    with suppress(FileNotFoundError, pa.ArrowInvalid):
        snapshot.store.read(file)
        return True
    return False
