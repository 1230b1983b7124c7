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


def with_ranking(rollup: pa.Table, by: Sequence[str]) -> pa.Table:
    """Add the columns that `contenders` reads. The hashes hold within this process only."""
    keys = zip(*(rollup[key].to_pylist() for key in by), strict=True)
    weights = rollup["cost"].cast(pa.float64()).to_numpy() + integers(rollup["calls"]) * _CALL_WEIGHT
    return rollup.append_column("hash", [np.fromiter(map(hash, keys), np.int64)]).append_column("weight", [weights])


def contenders(rows: pa.Table, top: int) -> Flags:
    """All rows of the `top` costliest groups, and those of a few others."""
    cell_count = 2 ** max(len(rows), top).bit_length()
    cells, weights = integers(rows["hash"]) & (cell_count - 1), rows["weight"].to_numpy()
    heaviest = np.zeros(cell_count)
    np.maximum.at(heaviest, cells, weights)
    heaviest.partition(-top)
    in_reach = np.bincount(cells, weights, cell_count) >= heaviest[-top] * (1 - _MARGIN)
    return in_reach[cells]
