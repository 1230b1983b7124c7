"""Queries over the time that nodes cost money. No day bears on another, so each past day's rows are kept."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.finance import ClosedMonth, NodeCost, Payer, ServerGpus
from fleetmeter_core.times import EPOCH, from_microseconds, to_microseconds
from fleetmeter_warehouse.gpu.stored import Split, running_in
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.ranges import TimeRange, time_sql
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.statements.tables import WHOLE, label_names
from fleetmeter_warehouse.reports.whole_days import check_ends
from fleetmeter_warehouse.rollups import HOUR_US
from fleetmeter_warehouse.sql import UNSTORED_SPLIT, label_parts, literal, render, scan, split_sql

_WHOLE_DAY_MIN = timedelta(hours=23)


@dataclass(frozen=True)
class _Day:
    """The part of a billing day that is in the range and cost money, and the files whose calls may have run in it."""

    date: date
    period: TimeRange
    length: timedelta
    files: tuple[DataFile, ...]


def node_shares(reader: Reader, period: TimeRange, labels: Sequence[str], *, daily: bool = False) -> pa.Table:
    """The rows of `node_shares.sql`, for the range or each of its days. `labels` are SQL over the split's columns."""
    check_ends(reader.snapshot, period)
    parts = label_parts(labels)
    days = list(node_costs(reader, period, tuple(labels))) or [_no_node_costs(labels)]
    sql = render(template("statements/node_shares"), reader.snapshot, day="day" if daily else "NULL::DATE", **parts)
    return reader.fetch(sql, node_days=pa.concat_tables(days))


def node_costs(reader: Reader, period: TimeRange, labels: tuple[str, ...]) -> Iterator[pa.Table]:
    """The rows of `node_costs.sql`, in parts. Days that follow each other and are not kept take one query."""
    snapshot, cache = reader.snapshot, reader.database.sums
    records = tuple(event.id for kind in (NodeCost, ServerGpus, ClosedMonth) for event in snapshot.controls(kind))

    def key(day: _Day) -> Hashable:
        return "node_costs", day, records, labels

    kept = {day: cache.find(key(day)) for day in _days(reader, period)}
    for missing, run in groupby(kept, lambda day: kept[day] is None):
        if not missing:
            yield from map(kept.get, run)
            continue
        days = list(run)
        whole = TimeRange(days[0].period.since, days[-1].period.until)
        yield (rows := fetch_split(reader, "{node_costs}", whole, label_parts(labels)))
        # A part of a day is seldom asked for again, since most ranges move with the clock.
        for day in (day for day in days if day.length >= _WHOLE_DAY_MIN):
            cache.keep(key(day), day.files, rows.filter(pc.equal(rows["day"], day.date)))


def _no_node_costs(labels: Sequence[str]) -> pa.Table:
    texts = dict.fromkeys(("node", *Payer._fields, *label_names(labels)), pa.string())
    sums = dict.fromkeys(("gpu_microseconds", "picos", "tokens"), WHOLE)
    return pa.schema({"day": pa.date32(), **texts, **sums}).empty_table()


def fetch_split(
    reader: Reader,
    source: str,
    period: TimeRange,
    parts: Mapping[str, str],
    parameters: Mapping[str, object] | None = None,
    **tables: pa.Table,
) -> pa.Table:
    """Run SQL that reads the range's spans and its split, whether or not the ledger holds that yet."""
    snapshot, since, until = reader.snapshot, period.since or EPOCH, min(period.until or reader.now, reader.now)
    split = Split(snapshot, to_microseconds(since), to_microseconds(until))
    spans = span_parts(snapshot, TimeRange(period.since, until))
    days = since.astimezone(UTC).date(), until.astimezone(UTC).date()
    sums = scan(snapshot, "summed_split", [it for it in snapshot.files("summed_split") if days[0] <= it.day <= days[1]])
    sql = render(source, snapshot, gpu_split=split_sql(snapshot, split), summed_split=sums, **spans, **parts)
    return reader.fetch(sql, parameters, **{UNSTORED_SPLIT: split}, **tables)


def files_running_in(snapshot: Snapshot, since: datetime, until: datetime) -> Sequence[DataFile]:
    """In the whole UTC hours of the range, since an hour's calls are split together."""
    from_us, to_us = to_microseconds(since), to_microseconds(until)
    return running_in(snapshot.store, snapshot.files("call"), from_us - from_us % HOUR_US, to_us + -to_us % HOUR_US)


def _days(reader: Reader, period: TimeRange) -> Iterator[_Day]:
    """As the view cuts them, so that the days of two queries never overlap."""
    snapshot = reader.snapshot
    if snapshot.controls(NodeCost):
        so_far = TimeRange(period.since, min(period.until or reader.now, reader.now))
        sql = render(template("statements/cost_days"), snapshot, **span_parts(snapshot, so_far))
        for row in reader.fetch(sql).to_pylist():
            since, until = from_microseconds(row["from_us"]), from_microseconds(row["to_us"])
            files = tuple(files_running_in(snapshot, since, until))
            yield _Day(row["day"], TimeRange(since, until), until - since, files)


def span_parts(snapshot: Snapshot, period: TimeRange) -> dict[str, str]:
    since, until = (time_sql(end) if end else "NULL" for end in (period.since, period.until))
    return {"billing_zone": literal(snapshot.billing.timezone), "since": since, "until": until, "unsplit_days": "[]"}
