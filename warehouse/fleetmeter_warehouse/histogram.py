"""Histograms that add up over any range. A bucket holds the values above GROWTH^(bucket-1), up to GROWTH^bucket."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleetmeter_warehouse.columns import Integers

Floats = NDArray[np.float64]

# A bucket's geometric middle is then within 1.5% of every value in it.
GROWTH = 1.03
# Values up to 0.001 count as zero. The highest bucket is past every value that an event may carry.
ZERO_BUCKET = -234

HISTOGRAM = pa.list_(pa.struct([("bucket", pa.int16()), ("calls", pa.int32())]))

# Counting in a grid of every group's every bucket beats sorting, while it has no more cells than this for each entry.
_GRID_CELLS_PER_ENTRY_MAX = 4


def histograms(values: Floats, group_of_value: Integers, group_count: int) -> pa.Array:
    """One histogram for each group, listing in order only the buckets that hold something."""
    smallest = GROWTH ** (ZERO_BUCKET - 0.5)
    buckets = np.ceil(np.log(np.maximum(values, smallest)) / np.log(GROWTH)).astype(np.int16)
    return _count(buckets, None, group_of_value.copy(), group_count)


def added(rows: pa.ChunkedArray, group_of_row: Integers, group_count: int) -> pa.Array:
    """The sum of each group's histograms."""
    starts, buckets, calls = _entries(rows)
    return _count(buckets, calls, np.repeat(group_of_row, np.diff(starts)), group_count)


def percentiles(rows: pa.ChunkedArray, percents: Sequence[int]) -> list[pa.Array]:
    """For each percent, each histogram's least value that so many of its calls do not pass. Null if it is empty."""
    starts, buckets, calls = _entries(rows)
    running = np.concatenate([[0], np.cumsum(calls, dtype=np.int64)])
    before, totals = running[starts[:-1]], np.diff(running[starts])
    columns = []
    for percent in percents:
        ranks = -(-totals * percent // 100)
        found = np.concatenate(([ZERO_BUCKET], buckets))[np.searchsorted(running, before + ranks)]
        columns.append(pa.array(np.where(found == ZERO_BUCKET, 0, GROWTH ** (found - 0.5)), mask=totals == 0))
    return columns


def _entries(rows: pa.ChunkedArray) -> tuple[Integers, NDArray[np.int16], NDArray[np.int32]]:
    """Where each histogram starts among the entries of all, and their buckets and counts."""
    whole = rows.chunk(0) if rows.num_chunks == 1 else rows.combine_chunks()
    starts = np.asarray(whole.offsets, np.int64)
    buckets, calls = map(np.asarray, whole.flatten().flatten())
    return starts - starts[0], buckets, calls


def _count(buckets: NDArray[np.int16], calls: NDArray[np.int32] | None, cells: Integers, group_count: int) -> pa.Array:
    """`cells` comes as each entry's group, and is overwritten."""
    lowest, highest = (int(buckets.min()), int(buckets.max())) if len(buckets) else (0, 0)
    width = highest - lowest + 1
    cells *= width
    cells += buckets - lowest
    if group_count * width <= _GRID_CELLS_PER_ENTRY_MAX * len(cells):
        grid = np.bincount(cells, calls)
        cells = np.flatnonzero(grid > 0)
        counts = grid[cells]
    elif calls is None:
        cells, counts = np.unique(cells, return_counts=True)
    else:
        cells, places = np.unique(cells, return_inverse=True)
        counts = np.bincount(places, calls)
    entries = pa.StructArray.from_arrays(
        [(cells % width + lowest).astype(np.int16), pa.array(counts).cast(pa.int32())],
        fields=list(HISTOGRAM.value_type),
    )
    starts = np.searchsorted(cells, np.arange(group_count + 1) * width)
    return pa.ListArray.from_arrays(starts.astype(np.int32), entries)
