"""Derives costs, summaries and caps again from the stored events. Workers and readers may go on meanwhile."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date

from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_streams.caps import refold_caps
from fleetmeter_streams.restate import Restated, Restatement, Rules
from fleetmeter_streams.verify import stray_summaries
from fleetmeter_warehouse.kinds import cap
from fleetmeter_warehouse.ledger import Change, Conflict, Ledger, by_day


def rebuild(ledger: Ledger, aimd: AimdSettings) -> Iterator[Restated]:
    """One commit for each day, so that stopping halfway leaves whole books."""
    for day in by_day(ledger.snapshot().files("call")):
        yield _rebuild_day(ledger, day)
    _rebuild_the_rest(ledger, aimd)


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


def _rebuild_the_rest(ledger: Ledger, aimd: AimdSettings) -> None:
    snapshot = ledger.snapshot()
    caps = refold_caps(snapshot, aimd)
    added = [] if caps is None else snapshot.store.write(cap.KIND, caps)
    while True:
        # A fold that waited for a pause in the traffic might never commit, so what came meanwhile gives way to it.
        snapshot = ledger.snapshot()
        # The split of GPU time is made again from the new files of calls.
        removed = [*snapshot.files("cap"), *snapshot.files("gpu_split"), *stray_summaries(snapshot)]
        with suppress(Conflict):
            ledger.commit(snapshot, Change(added, removed))
            return
