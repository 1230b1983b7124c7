"""Histograms that add up over any range. A bucket holds the values above GROWTH^(bucket-1), up to GROWTH^bucket."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleetmeter_warehouse.columns import Integers

# A bucket's geometric middle is then within 1.5% of every value in it.
GROWTH = 1.03
# Values up to 0.001 count as zero. The highest bucket is past every value that an event may carry.
ZERO_BUCKET = -234
BUCKET_COUNT = 1024

HISTOGRAM = pa.list_(pa.struct([("bucket", pa.int16()), ("calls", pa.int32())]))


def buckets_of(values: NDArray[np.float64]) -> Integers:
    smallest = GROWTH ** (ZERO_BUCKET - 0.5)
    return np.ceil(np.log(np.maximum(values, smallest)) / np.log(GROWTH)).astype(np.int64)


def histograms(values: NDArray[np.float64], group_of_value: Integers, group_count: int) -> pa.Array:
    """One histogram for each group, listing only the buckets that hold something."""
    cells, counts = np.unique(group_of_value * BUCKET_COUNT + (buckets_of(values) - ZERO_BUCKET), return_counts=True)
    entries = pa.StructArray.from_arrays(
        [(cells % BUCKET_COUNT + ZERO_BUCKET).astype(np.int16), counts.astype(np.int32)],
        fields=list(HISTOGRAM.value_type),
    )
    starts = np.searchsorted(cells, np.arange(group_count + 1) * BUCKET_COUNT)
    return pa.ListArray.from_arrays(starts.astype(np.int32), entries)
