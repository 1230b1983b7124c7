"""What retries cost, and whether they reuse the cache."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.capacity.reuse import REUSED_BELOW_SHARE, CacheState, cache_state
from fleetmeter_core.capacity.verdicts import LONG_PROMPT_TOKENS
from fleetmeter_core.events.traffic import RETRY_GAP_MAX
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.ledger.files import longest_call_us
from fleetmeter_warehouse.reports.capacity.queries import fetch, query_sql, recorded_range, table_of
from fleetmeter_warehouse.reports.file_groups import file_groups
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Answer, Reader, template
from fleetmeter_warehouse.reports.selection import Filters, Selection, parse_by
from fleetmeter_warehouse.reports.statements.node_days import fetch_split
from fleetmeter_warehouse.sql import dimension_sql, render, scan

GROUPS = ("model", "node", "tenant")
DEFAULT_BY = ",".join(GROUPS)
# How far before the range an earlier attempt is looked for.
LOOK_BACK = timedelta(hours=1)
# A stack's speed on cold prompts is taken from files spread over the range, with about this many calls in all.
PACE_CALLS = 600_000


@dataclass(frozen=True, kw_only=True)
class Retries:
    """A row of the report. It also has the dimensions that it is grouped by."""

    calls: int
    retries: int
    retry_rate: float
    retry_prompt_tokens: int
    reprocessed_tokens: int
    reprocessed_share: float | None
    estimated: bool
    wasted_gpu_seconds: float
    wasted_gpu_cost: Decimal | None
    wasted_cost: Decimal | None
    retry_cost_ratio: float | None
    cache: CacheState | None
    cache_stopped_since: datetime | None


@dataclass(frozen=True)
class Cache:
    node: str
    model: str
    cache: CacheState
    cache_stopped_since: datetime | None


def parse_groups(by: str) -> Sequence[str]:
    return parse_by(by) or GROUPS


def retries(reader: Reader, selection: Selection, by: Sequence[str] = GROUPS) -> Answer:
    """Most retries first, with each node and model's `caches` beside them. `by` comes from `parse_groups`."""
    since, until = recorded_range(reader.snapshot, selection.period)
    selection = Selection(TimeRange(min(since, until), until), selection.filters)
    others = sorted({*by, *selection.filters.columns}.difference(GROUPS))
    # The totals use one core and no SQL, so they are added up while DuckDB reads the calls.
    with ThreadPoolExecutor(1) as beside:
        summed = beside.submit(totals, reader, selection, [*GROUPS, *others], None, ("calls", "microseconds", "cost"))
        attempts = _attempts(reader, since, until, selection.filters, others)
    caches = table_of(Cache, list(_caches(reader, attempts)))
    rows = reader.query(
        render(
            template("capacity/retry_sums"),
            reader.snapshot,
            by=", ".join(_aliases(by, others)),
            others=_listed(_aliases(others, others)),
        ),
        {"worst_first": list(get_args(CacheState))},
        totals=_aliased(summed.result(), others),
        retries=_aliased(attempts, others),
        caches=caches,
    )
    rows = rows.rename_columns([*by, *rows.column_names[len(by) :]])
    return Answer(rows, {"caches": caches.to_pylist()})


def _attempts(reader: Reader, since: datetime, until: datetime, filters: Filters, others: Sequence[str]) -> pa.Table:
    """Each retry that passes the filters. The attempt before it is of the same tenant, and need not pass the rest."""
    files, aliases = reader.snapshot.files("call", since - LOOK_BACK, until), _aliases(others, others)
    selected = _listed(
        f"{dimension_sql(name, reader.snapshot)} AS {alias}" for name, alias in zip(others, aliases, strict=True)
    )
    troubled = pa.concat_tables(_troubled(reader, TimeRange(since - LOOK_BACK, until), filters, selected))
    # It starts on an hour, so that the stored shares serve.
    began = (since - 2 * LOOK_BACK).replace(minute=0, second=0, microsecond=0)
    troubled = fetch_split(reader, template("capacity/shares"), TimeRange(began, until), {}, troubled=troubled)
    stride = 1 + sum(file.rows for file in files) // PACE_CALLS
    paces = fetch(reader, "paces", files[::-stride], {})
    rules = {"gap": RETRY_GAP_MAX, "long_prompt_tokens": LONG_PROMPT_TOKENS, "reused_below": REUSED_BELOW_SHARE}
    parts = {"others": _listed(aliases)}
    rows = fetch(reader, "attempts", [], rules | {"since": since}, parts, troubled=troubled, paces=paces)
    rows = rows.rename_columns(dict(zip(aliases, others, strict=True)))
    return rows.filter(filters.passes(rows))


def _troubled(reader: Reader, period: TimeRange, filters: Filters, others: str) -> Iterator[pa.Table]:
    """A group of files at a time, each with the files so near it that they may hold its calls' other attempts."""
    snapshot = reader.snapshot
    of_tenants, tenants = Filters(tuple(item for item in filters.values if item[0] == "tenant")).sql(snapshot)
    files = snapshot.files("call", period.since, period.until)
    longest_us = max((longest_call_us(snapshot.store, file) for file in files), default=0)
    reach = RETRY_GAP_MAX + timedelta(minutes=1, microseconds=longest_us)
    for group in file_groups(snapshot, period):
        spans = [(from_microseconds(it.first_us) - reach, from_microseconds(it.last_us) + reach) for it in group.files]
        near = dict.fromkeys(file for span in reader.until_stopped(spans) for file in snapshot.files("call", *span))
        in_reach = TimeRange(min(spans)[0], max(until for _, until in spans)).sql() if spans else "false"
        parts = {"near": scan(snapshot, "call", list(near)), "in_reach": in_reach, "in_range": group.in_range}
        sql = query_sql(snapshot, "troubled", group.calls, others=others, of_tenants=of_tenants, **parts)
        yield group.fetch(reader, sql, tenants)


def _aliases(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Names for SQL, which would take `tag.Env` and `tag.env` for one column."""
    return [f"dimension_{others.index(name)}" if name in others else name for name in names]


def _aliased(rows: pa.Table, others: Sequence[str]) -> pa.Table:
    return rows.rename_columns(_aliases(rows.column_names, others))


def _listed(columns: Iterable[str]) -> str:
    return "".join(f"{column}, " for column in columns)


def _caches(reader: Reader, attempts: pa.Table) -> Iterator[Cache]:
    telling = attempts.filter(pc.is_valid(attempts["reused"])).sort_by("ended_at")
    stacks = telling.group_by(["node", "model"], use_threads=False).aggregate(
        [("reused", "list"), ("ended_at", "list")]
    )
    for index, stack in enumerate(reader.rows_of(stacks.drop_columns("ended_at_list"))):
        state, change = cache_state(stack["reused_list"])
        if state:
            since = None if change is None else stacks["ended_at_list"][index][change].as_py()
            yield Cache(stack["node"], stack["model"], state, since)
