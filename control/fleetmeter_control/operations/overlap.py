"""Which rows of a provider's export must not be stored, since the books would then count their calls twice."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.events.fields import DURATION_MAX
from fleetmeter_core.reconciliation import NO_MODEL, booked_differences, model_key
from fleetmeter_core.times import EPOCH, from_microseconds, to_microseconds
from fleetmeter_producers.imports.source import Lines
from fleetmeter_producers.imports.usage import Staged
from fleetmeter_warehouse.columns import DAY_US, Flags, flags, group_rows, integers
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.reader import template
from fleetmeter_warehouse.sql import open_duckdb, render

_SPANS = """
    SELECT
        line, call_id AS id, node, provider, model, ended_at AS ended_us, summed_calls IS NOT NULL AS is_sum,
        coalesce(summed_since, sent_at, ended_at) AS since_us,
        coalesce(2 * ended_at - summed_since, ended_at + 1) AS until_us
    FROM calls
"""


@dataclass
class Overlap:
    # Rows for a time in which the books have other calls of the same model, and those calls' providers.
    covered: Lines = field(default_factory=lambda: np.empty(0, np.int64))
    providers: set[str] = field(default_factory=set)
    # Sums whose span had not ended when the file was saved. A later download has other figures for them.
    unfinished: Lines = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def lines(self) -> Lines:
        return np.concatenate([self.covered, self.unfinished])


def find_overlap(snapshot: Snapshot, staged: Staged, saved_at: datetime, *, on_top: bool) -> Overlap:
    if not staged.row_count:
        return Overlap()
    rows = staged.rows(_SPANS)
    lines = integers(rows["line"])
    unfinished = flags(rows["is_sum"]) & (integers(rows["until_us"]) > to_microseconds(saved_at))
    covered, providers = (np.zeros(len(rows), bool), set[str]()) if on_top else _covered(snapshot, rows)
    return Overlap(lines[covered & ~unfinished], providers, lines[unfinished])


def _covered(snapshot: Snapshot, rows: pa.Table) -> tuple[Flags, set[str]]:
    since_us, until_us = integers(rows["since_us"]), integers(rows["until_us"])
    # Rows with absurd times are rejected later.
    first, last = (from_microseconds(int(np.clip(us, 0, 2**55))) for us in (since_us.min(), until_us.max()))
    with open_duckdb(snapshot.store.storage) as database:
        query = render(template("other_calls"), snapshot, first - DURATION_MAX, last + DURATION_MAX)
        found = database.register("file", rows).sql(query).to_arrow_table()
    spans = defaultdict[tuple[str, str], list[tuple[int, ...]]](list)
    for span in found.filter(found["line"].is_null()).to_pylist():
        spans[span["provider"], model_key(span["model"])].append((span["since_us"], span["until_us"]))
    # A difference that was booked stands for all of the provider's calls that the books lacked on those days.
    for days, _ in booked_differences(snapshot.controls(Adjustment)):
        ends = ((day - EPOCH.date()).days * DAY_US for day in (days.first, days.last + timedelta(days=1)))
        spans[days.provider, model_key(NO_MODEL)].append(tuple(ends))

    # A row that is stored already is a repeat, which the stream counts once.
    is_new = ~flags(pc.is_in(rows["line"], found["line"]))
    covered, providers, groups = np.zeros(len(rows), bool), set(), group_rows(rows["provider"], rows["model"])
    for group, row in enumerate(rows.take(groups.first_rows).to_pylist()):
        members, key = np.flatnonzero((groups.of_row == group) & is_new), model_key(row["model"])
        for (provider, other_key), times in spans.items():
            # A model is matched under any provider's name, since a gateway and a proxy may each have their own.
            if key == other_key or (provider == row["provider"] and model_key(NO_MODEL) in (key, other_key)):
                starts, ends = np.array(sorted(times)).T
                reached = np.concatenate([[0], np.maximum.accumulate(ends)])
                hits = members[reached[starts.searchsorted(until_us[members])] > since_us[members]]
                covered[hits] = True
                providers |= {provider} if len(hits) else set()
    return covered, providers
