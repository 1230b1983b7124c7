"""Measures that add up. One function sums calls, or sums of calls, for the stored summaries and for the reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fleetmeter_warehouse import histogram
from fleetmeter_warehouse.columns import (
    MINUTE_US,
    Integers,
    billed_microseconds,
    flags,
    group_rows,
    group_sums,
    integers,
)
from fleetmeter_warehouse.schema import MONEY, TIME, Kind, column

HOUR_US = 60 * MINUTE_US

# The start of the stretch of time that a row sums up.
START = "starts_at"

TOKENS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")
FIGURES = ("queued_ms", "first_token_ms", "prompt_tps", "decode_tps")

USAGE = ("calls", *TOKENS, "microseconds", "cost", "unpriced_calls")
MEANS = tuple(f"{figure}_{part}" for figure in (*FIGURES, "concurrency") for part in ("count", "sum"))
HISTOGRAMS = tuple(f"{figure}_histogram" for figure in FIGURES)

_TYPES = {"cost": MONEY, "sum": pa.float64(), "histogram": histogram.HISTOGRAM}
_SOURCES = {
    "calls": ("summed_calls",),
    "microseconds": ("sent_at", "ended_at", "summed_microseconds"),
    "unpriced_calls": ("cost", "summed_calls"),
}


def measure_type(measure: str) -> pa.DataType:
    return _TYPES.get(measure.rpartition("_")[2], pa.int64())


def rollup_schema(keys: Iterable[str], measures: Iterable[str]) -> pa.Schema:
    columns = [*((key, pa.string()) for key in keys), *((measure, measure_type(measure)) for measure in measures)]
    return pa.schema([(START, TIME), *columns])


def call_columns(measures: Iterable[str]) -> set[str]:
    """The columns of `calls` that these are made from."""
    return {name for measure in measures for name in _SOURCES.get(measure, [_source(measure)])}


def roll_up(rows: pa.Table, starts_us: Integers, keys: Sequence[str], measures: Sequence[str]) -> pa.Table:
    """One row for each start and set of keys. `rows` are calls, or rollups that have these keys and measures."""
    of_row, first_rows = group_rows(*(rows[key] for key in keys), starts_us)
    add_up = _of_rollups if START in rows.column_names else _of_calls
    columns = [starts_us[first_rows], *(rows[key].take(first_rows) for key in keys)]
    columns += [add_up(rows, measure, of_row, len(first_rows)) for measure in measures]
    return pa.table(columns, schema=rollup_schema(keys, measures))


@dataclass(frozen=True)
class Summary:
    """A rollup that is stored beside a file of calls."""

    name: str
    grain_us: int
    keys: tuple[str, ...]
    measures: tuple[str, ...]
    # What its files call the column START.
    start_column: str = START

    def __call__(self, calls: pa.Table) -> pa.Table:
        starts_us = integers(calls["ended_at"]) // self.grain_us * self.grain_us
        return roll_up(calls, starts_us, self.keys, self.measures).rename_columns({START: self.start_column})

    def kind(self) -> Kind:
        starts_at = column(START, TIME, "The start of the hour or the day in which the calls ended")
        schema = rollup_schema(self.keys, self.measures).set(0, starts_at)
        return Kind(self.name, schema, START, is_summary=True, summarize=self, dictionary_columns=(START, *self.keys))


def _source(measure: str) -> str:
    return measure.rpartition("_")[0] if measure in MEANS or measure in HISTOGRAMS else measure


def _of_calls(calls: pa.Table, measure: str, groups: Integers, count: int) -> object:
    if measure == "calls":
        summed = calls["summed_calls"]
        if summed.null_count == len(summed):
            return np.bincount(groups, minlength=count)
        return group_sums(groups, integers(summed, null=1), count)
    if measure == "unpriced_calls":
        # A sum of an unknown number of calls counts as one here, so that its missing price shows.
        unpriced = flags(calls["cost"].is_null())
        return group_sums(groups[unpriced], np.maximum(integers(calls["summed_calls"].filter(unpriced)), 1), count)
    if measure == "microseconds":
        return group_sums(groups, billed_microseconds(calls), count)
    if _source(measure) == measure:
        return _of_rollups(calls, measure, groups, count)
    figures = calls[_source(measure)]
    if figures.null_count:
        figures, groups = figures.drop_null(), groups[flags(figures.is_valid())]
    if measure in HISTOGRAMS:
        return histogram.histograms(figures.to_numpy(), groups, count)
    return np.bincount(groups, figures.to_numpy() if measure.endswith("_sum") else None, count)


def _of_rollups(rows: pa.Table, measure: str, groups: Integers, count: int) -> object:
    values = rows[measure]
    if values.type == MONEY:
        return _money_sums(values, groups, count)
    if measure in HISTOGRAMS:
        return histogram.added(values, groups, count)
    if values.type == pa.float64():
        return np.bincount(groups, values.to_numpy(), count)
    return (
        np.zeros(count, np.int64) if values.null_count == len(values) else group_sums(groups, integers(values), count)
    )


def _money_sums(amounts: pa.ChunkedArray, groups: Integers, count: int) -> pa.Array:
    """Long addition of the decimals' four 32-bit digits. Null counts as 0."""
    whole = (amounts.fill_null(pa.scalar(0, MONEY)) if amounts.null_count else amounts).combine_chunks()
    digits = np.frombuffer(whole.buffers()[1] or b"", np.uint32, 4 * len(whole), 16 * whole.offset).reshape(-1, 4)
    sums = np.empty((count, 4), np.uint32)
    carried = np.zeros(count, np.int64)
    for place in range(4):
        if digits[:, place].any():
            np.add.at(carried, groups, digits[:, place].astype(np.int64))
        sums[:, place] = carried
        carried >>= 32
    return pa.Array.from_buffers(MONEY, count, [None, pa.py_buffer(sums)])
