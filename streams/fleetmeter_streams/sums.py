"""Adds up a UTC day's calls, and its split of GPU time, into rows of which a statement makes the same lines.

Calls share a row only if they are alike in all that chooses a rate or a term, and ended between the same two times at
which one of those changes.
"""

import uuid
from collections.abc import Sequence
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_core.events.admission import Budget, Key
from fleetmeter_core.events.chargeback import CostCenter, Markup
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import latest
from fleetmeter_core.key_lines import key_lines
from fleetmeter_core.times import to_microseconds
from fleetmeter_streams.dropped import dropped_rows
from fleetmeter_streams.forget import with_column, with_nulls
from fleetmeter_streams.summaries import summarize, summarized_kinds, write_day
from fleetmeter_warehouse.columns import (
    DAY_US,
    MINUTE_US,
    WEEK_US,
    Groups,
    Integers,
    duration_microseconds,
    flags,
    group_rows,
    integers,
)
from fleetmeter_warehouse.costs import PRICING_KEYS
from fleetmeter_warehouse.kinds import call, dropped_call, gpu_split, summed_split
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import day_bounds_us
from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.schema import COUNTS, TIME
from fleetmeter_warehouse.summed import midnights

# These have no bound on their number. One stays only where a budget for all time must go on counting its spend.
_UNBOUNDED = ("job", "user", "key_id")
_BOUNDED = tuple(name for name in DIMENSIONS if name not in _UNBOUNDED)
_DESCRIBING = (
    *("original_tenant", "credential", "tokens_estimated", "import_id", "operation"),
    *("hardware", "quantization", "adapter", "requested_model", "summed_since"),
)
_CALL_KEYS = tuple(dict.fromkeys((*DIMENSIONS, *PRICING_KEYS, *_DESCRIBING)))
_CALL_SUMS = (*TOKENS, "cost", "reported_cost", "summed_calls", "summed_microseconds")
# Reports tell a call that lacks one of these from one that has 0.
_MAY_LACK = ("input_tokens", "output_tokens", "cost", "reported_cost", "quantities", "sent_at")
_SPLIT_KEYS = (*_BOUNDED, "head", "server_gpus", "assigned_gpus")
_SPLIT_SUMS = ("picoseconds", "prompt_picoseconds", "tokens", "summed_calls")


class SummedDay:
    def __init__(self, snapshot: Snapshot, day: date) -> None:
        self._snapshot, self._day = snapshot, day
        self._from_us = day_bounds_us(day)[0]
        breaks = snapshot.price_book.breaks
        terms = [markup.valid_from for markup in snapshot.controls(Markup)]
        terms += [center.valid_from for center in snapshot.controls(CostCenter)]
        times_us = [*map(to_microseconds, (*midnights(snapshot, day), *breaks.times, *terms))]
        times_us += [self._from_us // WEEK_US * WEEK_US + minute * MINUTE_US for minute in breaks.minutes_of_week]
        self._breaks_us = np.unique(times_us)

    def write_calls(self, calls: pa.Table) -> list[DataFile]:
        """A file of sums, with summaries that are made of the calls and so keep the speeds and the jobs."""
        calls = calls.sort_by("ended_at")
        dated = self._dated_as_sums(calls)
        summaries = summarize(dated, summarized_kinds(compacted=True))
        summaries[dropped_call.KIND] = dropped_rows(calls)
        return write_day(self._snapshot.store, self._day, self._sum_calls(dated), summaries, compacted=True)

    def sum_split(self, shares: pa.Table) -> pa.Table:
        """`shares` are rows of the day's split, or sums of some."""
        if "summed_calls" not in shares.column_names:
            shares = shares.append_column("summed_calls", shares["tokens"].is_valid().cast(pa.int64()))
        ended_us, last_us = integers(shares["ended_at"]), integers(shares["ran_until"]) - 1
        # A call that ended on a later day has the terms of that moment, which may yet be changed.
        terms = np.where(ended_us < self._from_us + DAY_US, self._breaks_us.searchsorted(ended_us, "right"), ended_us)
        stretches = (
            terms,
            self._breaks_us.searchsorted(last_us, "right"),
            self._node_cost_bands(shares["node"], last_us),
        )
        groups = group_rows(*shares.select(_SPLIT_KEYS).columns, *stretches, shares["prompt_picoseconds"].is_valid())
        columns = _added(shares, groups, _SPLIT_KEYS, _SPLIT_SUMS)
        columns |= {name: shares[name].take(groups.first_rows) for name in ("ended_at", "ran_until")}
        weights = np.maximum(integers(shares["picoseconds"]), 1).astype(float)
        for name in gpu_split.RATES:
            means = np.bincount(groups.of_row, shares[name].to_numpy() * weights) / np.bincount(groups.of_row, weights)
            columns[name] = pa.array(means, from_pandas=True)
        return _table(columns, summed_split.SCHEMA)

    def _dated_as_sums(self, calls: pa.Table) -> pa.Table:
        """Each call at the middle of its stretch of the day, with its own length. A provider's sum stays as it is."""
        band = self._breaks_us.searchsorted(integers(calls["ended_at"]), "right")
        since_us, is_sum = self._breaks_us[band - 1], calls["summed_calls"].is_valid()
        middle_us = (since_us + self._breaks_us[band]) // 2
        lengths = np.array(self._snapshot.price_book.breaks.prompt_lengths)
        tiers = lengths[lengths.searchsorted(integers(calls["input_tokens"]), "right") - 1]
        values = {
            "sent_at": pa.array(middle_us - duration_microseconds(calls), TIME, mask=flags(calls["sent_at"].is_null())),
            "ended_at": pa.array(middle_us, TIME),
            "summed_since": pa.array(since_us, TIME),
            "prompt_tokens_min": pa.array(tiers),
        }
        for name, column in values.items():
            calls = with_column(calls, name, pc.if_else(is_sum, calls[name], column))
        return calls

    def _sum_calls(self, calls: pa.Table) -> pa.Table:
        for name, counted in _counted_for_good(self._snapshot).items():
            calls = with_nulls(calls, name, ~flags(pc.is_in(calls[name], pa.array(counted, pa.string()))))
        # A provider's sum may be of an unknown number of calls, and an advisor's tier goes by its own prompt's length.
        alone = flags(calls["summed_calls"].is_valid()) | flags(calls["advisor_model"].is_valid())
        has_tokens = integers(calls["input_tokens"]) + integers(calls["output_tokens"]) > 0
        lacks = (calls[name].is_null() for name in _MAY_LACK)
        groups = group_rows(*calls.select(_CALL_KEYS).columns, *lacks, has_tokens, alone * alone.cumsum())
        calls = with_column(calls, "summed_calls", calls["summed_calls"].fill_null(1))
        lengths = pc.subtract(calls["ended_at"], calls["sent_at"]).cast(pa.int64())
        columns = _added(with_column(calls, "summed_microseconds", lengths), groups, _CALL_KEYS, _CALL_SUMS)
        stem = f"sum-{uuid.uuid4().hex[:12]}"
        columns["id"] = pa.array([f"{stem}-{number}" for number in range(len(groups.first_rows))])
        columns["quantities"] = _added_quantities(calls["quantities"], groups)
        return _table(columns, call.KIND.schema)

    def _node_cost_bands(self, nodes: pa.ChunkedArray, times_us: Integers) -> Integers:
        """How many times within the day each row's node has changed its cost by then."""
        bands = np.zeros(len(nodes), np.int64)
        for cost in self._snapshot.controls(NodeCost):
            for at_us in map(to_microseconds, filter(None, (cost.valid_from, cost.valid_until))):
                if self._from_us < at_us < self._from_us + DAY_US:
                    bands += flags(pc.equal(nodes, cost.node)) & (times_us >= at_us)
        return bands


def _counted_for_good(snapshot: Snapshot) -> dict[str, set[str]]:
    """The jobs, users and keys whose spend a budget for all time counts. A key's budget covers its successors."""
    budgets = [it for it in latest(snapshot.controls(Budget)).values() if it.per == "total" and it.limit is not None]
    counted = {name: {getattr(budget, name) for budget in budgets} - {None} for name in _UNBOUNDED}
    lines = key_lines(snapshot.controls(Key))
    counted["key_id"] |= {key_id for key_id in lines if not counted["key_id"].isdisjoint(lines[key_id])}
    return counted


def _added(rows: pa.Table, groups: Groups, keys: Sequence[str], summed: Sequence[str]) -> dict[str, pa.Array]:
    """A sum of nothing but nulls is null."""
    grouped = rows.select(summed).append_column("group", pa.array(groups.of_row)).group_by("group")
    sums = grouped.aggregate([(name, "sum") for name in summed]).sort_by("group")
    return {name: rows[name].take(groups.first_rows) for name in keys} | {name: sums[f"{name}_sum"] for name in summed}


def _added_quantities(quantities: pa.ChunkedArray, groups: Groups) -> pa.Array:
    entries = quantities.combine_chunks().cast(pa.list_(pa.struct([("key", pa.string()), ("value", pa.int64())])))
    rows = pa.table([groups.of_row[integers(entries.value_parent_indices())], *entries.flatten().flatten()], [*"gkv"])
    sums = rows.group_by(["g", "k"]).aggregate([("v", "sum")]).sort_by([("g", "ascending"), ("k", "ascending")])
    offsets = pa.array(integers(sums["g"]).searchsorted(np.arange(len(groups.first_rows) + 1)), pa.int32())
    lacking = quantities.take(groups.first_rows).is_null().combine_chunks()
    return pa.MapArray.from_arrays(offsets, *(sums[it].combine_chunks() for it in ("k", "v_sum")), COUNTS, mask=lacking)


def _table(columns: dict[str, pa.Array], schema: pa.Schema) -> pa.Table:
    """The schema's other columns are null."""
    count = len(columns["tenant"])
    return pa.table([columns.get(field.name, pa.nulls(count, field.type)) for field in schema], schema=schema)
