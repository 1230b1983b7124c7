"""Which rows can belong to the costliest groups, found without grouping a million jobs by name.

Rows fall into cells by the hash of their keys. A cell's sum is at least that of any group in it, and its heaviest row
at most that of one group. So a cell whose sum is below N other cells' heaviest rows holds none of the top N.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fleetmeter_warehouse.columns import Flags, integers

# Calls break ties of cost, so all the calls there could be weigh less than the least amount of money.
_CALL_WEIGHT = 1e-24
# Far more than adding floats can be off by.
_MARGIN = 1e-6
_SAMPLE_STEP = 64


def with_ranking(rollup: pa.Table, by: Sequence[str]) -> pa.Table:
    """Add the columns that `contenders` reads. The hashes hold within this process only."""
    keys = zip(*(rollup[key].to_pylist() for key in by), strict=True)
    weights = rollup["cost"].cast(pa.float64()).to_numpy() + integers(rollup["calls"]) * _CALL_WEIGHT
    return rollup.append_column("hash", [np.fromiter(map(hash, keys), np.int64)]).append_column("weight", [weights])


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
