"""The records of what nodes cost."""

from datetime import UTC, datetime

import pyarrow as pa

from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import periods, timelines
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.schema import MONEY, TIME

_SCHEMA = pa.schema(
    {
        "node": pa.string(),
        "gpus": pa.float64(),
        "per_gpu_hour": MONEY,
        "per_month": MONEY,
        "valid_from": TIME,
        "valid_until": TIME,
    }
)


def node_costs(reader: Reader, history: bool = False) -> pa.Table:
    """Those that hold now, or with `history` all that ever hold."""
    now = datetime.now(UTC)
    rows = [
        cost.decision | {"valid_until": until}
        for _, timeline in sorted(timelines(reader.snapshot.controls(NodeCost)).items())
        for cost, until in periods(timeline)
        if (until != cost.valid_from if history else cost.valid_from <= now and (until is None or now < until))
    ]
    reader.check_size(len(rows))
    return pa.Table.from_pylist(rows, _SCHEMA)
