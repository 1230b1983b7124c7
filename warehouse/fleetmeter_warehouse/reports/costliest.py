"""Which rows can belong to the costliest groups, found without grouping a million jobs by name.

Rows fall into cells by the hash of their job. A cell's sum is at least that of any group in it, and its heaviest row
at most that of one group. So a cell whose sum is below N other cells' heaviest rows holds none of the top N.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_warehouse.columns import Flags, Integers, integers

# Calls break ties of cost, so all the calls there could be weigh less than the least amount of money.
_CALL_WEIGHT = 1e-24
# Far more than adding floats can be off by.
_MARGIN = 1e-6
_SAMPLE_STEP = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)


def with_ranking(rollup: pa.Table) -> pa.Table:
    """Add the columns that `contenders` reads."""
    weights = rollup["cost"].cast(pa.float64()).to_numpy() + integers(rollup["calls"]) * _CALL_WEIGHT
    return rollup.append_column("hash", [_hashes(rollup["job"])]).append_column("weight", [weights])


def _hashes(texts: pa.ChunkedArray) -> Integers:
    """Of each text's last 8 bytes and the 8 in its middle. Texts that share a hash only leave more contenders."""
    padded = pc.ascii_lpad(texts.fill_null(""), 16).combine_chunks()
    offsets = np.frombuffer(padded.buffers()[1], np.int32, len(padded) + 1)
    words = np.ndarray(max(int(offsets[-1]) - 7, 0), np.uint64, padded.buffers()[2] or b"", strides=(1,))
    mixed = (words[offsets[1:] - 8] * _ODD + words[offsets[1:] - np.diff(offsets) // 2 - 8]) * _ODD
    return np.asarray((mixed ^ mixed >> 32) * _ODD >> 32, np.int64)


def contenders(rows: pa.Table, top: int) -> Flags:
    """All rows of the `top` costliest groups, and those of a few others."""
    cell_count = 2 ** len(rows).bit_length()
    cells, weights = integers(rows["hash"]) & (cell_count - 1), rows["weight"].to_numpy()
    # Any rows give a true bound. Those as heavy as a sample's own top give a close one, and are few.
    heavy = np.flatnonzero(weights >= np.sort(weights[::_SAMPLE_STEP])[-top:].min(initial=np.inf))
    heavy_cells, places = np.unique(cells[heavy], return_inverse=True)
    heaviest = np.zeros(max(len(heavy_cells), top))
    np.maximum.at(heaviest, places, weights[heavy])
    in_reach = np.bincount(cells, weights, cell_count) >= np.sort(heaviest)[-top] * (1 - _MARGIN)
    return np.asarray(in_reach[cells], bool)
