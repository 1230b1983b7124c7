"""Arithmetic over whole Arrow columns."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

MINUTE_US = 60_000_000
DAY_US = 24 * 60 * MINUTE_US
WEEK_US = 7 * DAY_US

# A grid of all combinations of keys is quicker than a hash table, while it has no more cells than this for each row.
_GRID_CELLS_PER_ROW_MAX = 4


def integers(values: pa.ChunkedArray | pa.Array, *, null: int = 0) -> Integers:
    """A column of counts, or of times in microseconds."""
    values = values.cast(pa.int64())
    return np.asarray(values.fill_null(null) if values.null_count else values)


def flags(values: pa.ChunkedArray | pa.Array) -> Flags:
    return np.asarray(values.fill_null(False) if values.null_count else values)


def differ(left: pa.ChunkedArray | pa.Array, right: pa.ChunkedArray | pa.Array) -> Flags:
    """Null is the same as null, and differs from any value."""
    if pa.types.is_map(left.type):
        # Arrow cannot compare maps. The stream stores their entries in order of name, so lists of them can be.
        return np.array([one != other for one, other in zip(left.to_pylist(), right.to_pylist(), strict=True)], bool)
    return flags(pc.not_equal(left, right)) | (flags(left.is_null()) ^ flags(right.is_null()))


def duration_microseconds(calls: pa.Table) -> Integers:
    """From each call's send to its end, or 0 where it was never sent."""
    return integers(pc.subtract(calls["ended_at"], calls["sent_at"]))


def billed_microseconds(calls: pa.Table) -> Integers:
    """The same, and for a sum that retention made, its calls' total. A batch's calls lack that column."""
    summed = integers(calls["summed_microseconds"]) if "summed_microseconds" in calls.column_names else 0
    return duration_microseconds(calls) + summed


def sorted_by_time(rows: pa.Table) -> pa.Table:
    """Rows with equal times keep their order."""
    times_us = integers(rows["ended_at"])
    return rows if np.all(times_us[:-1] <= times_us[1:]) else take_rows(rows, np.argsort(times_us, kind="stable"))


def take_rows(rows: pa.Table, numbers: Integers) -> pa.Table:
    """As `Table.take`, but quick for the columns that are all null, which most of a call's are."""
    taken, nulls = pa.array(numbers), cache(partial(pa.nulls, len(numbers)))
    columns = [nulls(it.type) if it.null_count == len(it) else it.take(taken) for it in rows.columns]
    return pa.Table.from_arrays(columns, schema=rows.schema)


def codes(values: pa.ChunkedArray | Integers) -> Integers:
    """Number the distinct values from 0, in the order of their first appearance."""
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    return integers((encoded if isinstance(encoded, pa.Array) else encoded.combine_chunks()).indices)


class Groups(NamedTuple):
    # Each row's group, numbered in the order of first appearance, and each group's first row.
    of_row: Integers
    first_rows: Integers


def group_rows(*keys: pa.ChunkedArray | Integers) -> Groups:
    """Group the rows that are equal in every key. A key that is dictionary-encoded needs no hashing."""
    count = len(keys[0])
    combined, combinations = np.zeros(count, np.int64), 1
    for key_codes in map(_any_codes, keys):
        distinct = int(key_codes.max(initial=0)) + 1
        # Numbering anew is the costly part, so it waits until the next key would not fit.
        if combinations * distinct >= 2**63:
            combined, combinations = codes(combined).copy(), count
        combined *= distinct
        combined += key_codes
        combinations *= distinct
    if combinations > _GRID_CELLS_PER_ROW_MAX * count:
        combined = codes(combined)
        # Codes rise by one at each first appearance.
        return Groups(combined, np.flatnonzero(np.diff(np.maximum.accumulate(combined), prepend=-1)))
    grid = np.full(combinations, count)
    np.minimum.at(grid, combined, np.arange(count))
    first_rows = np.sort(grid[grid < count])
    grid[combined[first_rows]] = np.arange(len(first_rows))
    return Groups(grid[combined], first_rows)


def _any_codes(values: pa.ChunkedArray | Integers) -> NDArray[np.integer]:
    """Small numbers from 0, which are equal where the values are."""
    if isinstance(values, np.ndarray) or not pa.types.is_dictionary(values.type):
        values = pc.dictionary_encode(values)
    whole = values if isinstance(values, pa.Array) else values.combine_chunks()
    return np.asarray(whole.indices.fill_null(len(whole.dictionary)) if whole.null_count else whole.indices)


def group_sums(groups: Integers, values: Integers, count: int) -> Integers:
    """Unlike bincount, which adds floats, this is exact."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, groups, values)
    return sums
