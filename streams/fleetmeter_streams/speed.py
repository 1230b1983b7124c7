"""Stage 5: each node's speed. It folds calls into a row for each minute of each model on each node.

A row has counts, sums and histograms, which add up, so the rows of one minute from several batches need no merging.
The `node_speed` view shows them, and the speed report reads them in place of the calls.
"""

import pyarrow as pa

from fleetmeter_warehouse.kinds import node_speed


def fold_speed(calls: pa.Table) -> pa.Table:
    return node_speed.ROLLUP(calls)
