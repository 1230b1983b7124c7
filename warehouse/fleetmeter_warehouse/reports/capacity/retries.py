"""What retries cost, and whether they reuse the cache."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.capacity.reuse import REUSED_BELOW_SHARE, CacheState, cache_state
from fleetmeter_core.capacity.verdicts import LONG_PROMPT_TOKENS
from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.finance import NodeCost, node_cost_at
from fleetmeter_warehouse.reports.capacity.queries import fetch, recorded_range, table_of
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Answer, Reader, template
from fleetmeter_warehouse.reports.selection import Filters, Selection, parse_list
from fleetmeter_warehouse.schema import MONEY
from fleetmeter_warehouse.sql import render

GROUPS = ("model", "node", "tenant")
# The same prompt again this soon after a failure is a retry, even if no header says so.
RETRY_GAP_MAX = timedelta(minutes=10)
# How far before the range an earlier attempt is looked for.
LOOK_BACK = timedelta(hours=1)
# A stack's speed on cold prompts is taken from files spread over the range, with about this many calls in all.
PACE_CALLS = 600_000


@dataclass(frozen=True, kw_only=True)
class Retries:
    """A row of the report. Of the first three it has those that it is grouped by."""

    model: str | None = None
    node: str | None = None
    tenant: str | None = None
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
class _Rate:
    node: str
    since: datetime
    until: datetime
    gpus: int
    per_gpu_hour: Decimal


@dataclass(frozen=True)
class Cache:
    node: str
    model: str
    cache: CacheState
    cache_stopped_since: datetime | None


def parse_groups(by: str) -> Sequence[str]:
    return parse_list("by", by, GROUPS) or GROUPS


def retries(reader: Reader, period: TimeRange, by: Sequence[str] = GROUPS, tenant: str | None = None) -> Answer:
    """Most retries first, with each node and model's `caches` beside them. `by` comes from `parse_groups`."""
    since, until = recorded_range(reader.snapshot, period)
    selection = Selection(
        TimeRange(min(since, until), until), Filters.of({"tenant": None if tenant is None else [tenant]})
    )
    # The totals use one core and no SQL, so they are added up while DuckDB reads the calls.
    with ThreadPoolExecutor(1) as beside:
        summed = beside.submit(totals, reader, selection, GROUPS, None, ("calls", "microseconds", "cost"))
        attempts = _attempts(reader, since, until, tenant)
    caches = table_of(Cache, list(_caches(attempts)))
    rows = reader.query(
        render(template("capacity/retry_sums"), reader.snapshot, by=", ".join(by)),
        {"worst_first": list(get_args(CacheState))},
        totals=summed.result(),
        retries=attempts,
        rates=table_of(_Rate, list(_rates(reader.snapshot.controls(NodeCost), since, until))),
        caches=caches,
    )
    # DuckDB would divide a decimal as a float.
    hourly = rows["wasted_gpu_cost"].to_pylist()
    costs = pa.array([cost if cost is None else round(cost / 3600, MONEY_PLACES) for cost in hourly], MONEY)
    rows = rows.set_column(rows.column_names.index("wasted_gpu_cost"), "wasted_gpu_cost", costs)
    return Answer(rows, {"caches": caches.to_pylist()})


def _attempts(reader: Reader, since: datetime, until: datetime, tenant: str | None) -> pa.Table:
    files = reader.snapshot.files("call", since - LOOK_BACK, until)
    troubled = fetch(reader, "troubled", files, {"since": since - LOOK_BACK, "until": until, "tenant": tenant})
    stride = 1 + sum(file.rows for file in files) // PACE_CALLS
    paces = fetch(reader, "paces", files[::-stride], {})
    rules = {"gap": RETRY_GAP_MAX, "long_prompt_tokens": LONG_PROMPT_TOKENS, "reused_below": REUSED_BELOW_SHARE}
    return fetch(reader, "attempts", [], rules | {"since": since}, troubled=troubled, paces=paces)


def _rates(costs: Sequence[NodeCost], since: datetime, until: datetime) -> Iterator[_Rate]:
    for node in {cost.node for cost in costs}:
        own = [cost for cost in costs if cost.node == node]
        changes = {
            time for cost in own for time in (cost.valid_from, cost.valid_until) if time and since < time < until
        }
        for start, end in pairwise([since, *sorted(changes), until]):
            if cost := node_cost_at(own, node, start):
                yield _Rate(node, start, end, cost.gpus, cost.per_gpu_hour)


def _caches(attempts: pa.Table) -> Iterator[Cache]:
    telling = attempts.filter(pc.is_valid(attempts["reused"])).sort_by("ended_at")
    stacks = telling.group_by(["node", "model"], use_threads=False).aggregate(
        [("reused", "list"), ("ended_at", "list")]
    )
    for index, stack in enumerate(stacks.drop_columns("ended_at_list").to_pylist()):
        state, change = cache_state(stack["reused_list"])
        if state:
            since = None if change is None else stacks["ended_at_list"][index][change].as_py()
            yield Cache(stack["node"], stack["model"], state, since)
