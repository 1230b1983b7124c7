"""Queries over the time that nodes cost money. No day bears on another, so each past day's rows are kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.finance import NodeCost, ServerGpus
from fleetmeter_core.times import EPOCH, from_microseconds, to_microseconds
from fleetmeter_warehouse.gpu.layout import Layout, held
from fleetmeter_warehouse.gpu.stored import RULE_VERSION, Split, running_in, whole_hours_us
from fleetmeter_warehouse.kinds import day_node_costs
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.file_groups import GROUP_CALLS_MIN
from fleetmeter_warehouse.reports.ranges import TimeRange, time_sql
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.statements.day_query import DayQuery, no_rows
from fleetmeter_warehouse.reports.statements.tables import label_names
from fleetmeter_warehouse.reports.statements.terms import NO_STRETCH, TermsBook
from fleetmeter_warehouse.reports.whole_days import check_ends
from fleetmeter_warehouse.sql import UNSTORED_SPLIT, identifier, label_parts, literal, render, scan, split_sql
from fleetmeter_warehouse.summed import summed_until

_WHOLE_DAY_MIN = timedelta(hours=23)
_NODE, _NO_HEAD = identifier("node"), "NULL::VARCHAR"


@dataclass(frozen=True, eq=False)
class _Day:
    """The part of a billing day that is in the range and cost money."""

    since: datetime
    until: datetime
    query: DayQuery


def node_shares(
    reader: Reader, period: TimeRange, labels: Sequence[str], book: TermsBook | None = None, *, daily: bool = False
) -> pa.Table:
    """The rows of `node_shares.sql`, for the range or each of its days. The arguments are as for `node_costs`."""
    check_ends(reader.snapshot, period)
    # The rows are by node anyway, so that label needs no query of its own.
    further = [label for label in labels if label != _NODE]
    columns = dict(zip(further, label_names(further), strict=True))
    parts = label_parts([columns.get(label, label) for label in labels]) | {"day": "day" if daily else "NULL::DATE"}
    sql = render(template("statements/node_shares"), reader.snapshot, **parts)
    return reader.fetch(sql, node_days=node_costs(reader, period, further, book))


def node_costs(
    reader: Reader, period: TimeRange, labels: Sequence[str] = (), book: TermsBook | None = None
) -> pa.Table:
    """The rows of `node_costs.sql`. `labels` are SQL over the columns of the split.

    With a statement's `book`, they are also divided by `stretch_us`, which tells their terms, and by `head`.
    """
    cache, stretch = reader.database.sums, book.stretch_sql() if book else NO_STRETCH
    texts = pa.schema({"day": pa.date32(), **dict.fromkeys(label_names(labels), pa.string())}).empty_table()
    parts, stored, missing = [texts, no_rows(day_node_costs.KIND)], [], []
    for day in _days(reader, period, book):
        if not labels and (rows := _stored_rows(reader, day, book)) is not None:
            rows = rows.append_column("day", pa.repeat(day.query.day, len(rows)))
            stored.append(rows.append_column("since_us", pa.repeat(to_microseconds(day.since), len(rows))))
        elif (rows := cache.find((day.query.digest, stretch, *labels))) is not None:
            parts.append(rows)
        else:
            missing.append(day)
    for days in _runs(missing):
        more = (*labels, stretch, _head_sql(reader.snapshot, book))
        parts.append(rows := _fetch(TimeRange(days[0].since, days[-1].until), more, reader))
        # A part of a day is seldom asked for again, since most ranges move with the clock.
        for query in (day.query for day in days if day.until - day.since >= _WHOLE_DAY_MIN):
            cache.keep((query.digest, stretch, *labels), query.files, rows.filter(pc.equal(rows["day"], query.day)))
    if stored:
        of_month = book.stretch_sql("coalesce(stretch_us, since_us)") if book else NO_STRETCH
        sql = f"SELECT * EXCLUDE (since_us) REPLACE ({of_month} AS stretch_us) FROM days"
        parts.append(reader.fetch(sql, days=pa.concat_tables(stored)))
    return pa.concat_tables(parts, promote_options="default")


def node_days(reader: Reader, book: TermsBook) -> list[DayQuery]:
    return [day.query for day in _days(reader, book.period, book)]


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


def _stored_rows(reader: Reader, day: _Day, book: TermsBook | None) -> pa.Table | None:
    """Shares are rounded in the order of their labels, so rows that were stored without one may be a digit off."""
    rows = day.query.stored_rows(reader)
    return None if rows and book and book.sets_apart(rows["provider"].unique().drop_null().to_pylist()) else rows


def _fetch(period: TimeRange, labels: Sequence[str], reader: Reader) -> pa.Table:
    """The last two labels are the stretch and the head."""
    rows = fetch_split(reader, "{node_costs}", period, label_parts(labels))
    return rows.rename_columns(dict(zip(label_names(labels)[-2:], ("stretch_us", "head"), strict=True)))


def _runs(days: Sequence[_Day]) -> Iterator[list[_Day]]:
    """Days that follow each other take one query, up to a size, so a report that runs out of time leaves some kept."""
    run: list[_Day] = []
    for day in days:
        files: set[DataFile] = {file for one in run for file in one.query.files}
        if run and (run[-1].until != day.since or sum(file.rows for file in files) >= GROUP_CALLS_MIN):
            yield run
            run = []
        run.append(day)
    if run:
        yield run


def _days(reader: Reader, period: TimeRange, book: TermsBook | None) -> Iterator[_Day]:
    """As the view cuts them, so that the days of two queries never overlap."""
    snapshot = reader.snapshot
    if not (costs := held(snapshot.controls(NodeCost))):
        return
    so_far = TimeRange(period.since, min(period.until or reader.now, reader.now))
    layout, head, summed = Layout.of(snapshot), _head_sql(snapshot, book), summed_until(snapshot)
    sql = render(template("statements/cost_days"), snapshot, **span_parts(snapshot, so_far))
    for day, from_us, to_us in (row.values() for row in reader.fetch(sql).to_pylist()):
        since, until = from_microseconds(from_us), from_microseconds(to_us)
        files = running_in(snapshot.store, snapshot.files("call"), *(hours := whole_hours_us(since, until)))
        last_end = from_microseconds(max((file.last_us + 1 for file in files), default=to_us))
        # The files of a day that retention has summed up no longer tell how late its calls ended.
        stretch = book.stretch_sql() if book and (book.divides(since, last_end) or since < summed) else NO_STRETCH
        rates = sorted(
            (cost.node, max(starts_us, from_us), min(ends_us, to_us), cost.gpus, cost.per_gpu_hour, cost.per_month)
            for cost, starts_us, ends_us in costs
            if starts_us < to_us and ends_us > from_us
        )
        terms = rates, snapshot.billing.timezone, RULE_VERSION, layout.within(*hours), stretch, head
        run = partial(_fetch, TimeRange(since, until), (stretch, head))
        yield _Day(since, until, DayQuery(day_node_costs.KIND, day, until, files, terms, run))


def _head_sql(snapshot: Snapshot, book: TermsBook | None) -> str:
    return "head" if book and any(record.head for record in snapshot.controls(ServerGpus)) else _NO_HEAD


def span_parts(snapshot: Snapshot, period: TimeRange) -> dict[str, str]:
    since, until = (time_sql(end) if end else "NULL" for end in (period.since, period.until))
    return {"billing_zone": literal(snapshot.billing.timezone), "since": since, "until": until, "unsplit_days": "[]"}
