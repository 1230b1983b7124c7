"""Which nodes may still hold calls of a month."""

from datetime import datetime

from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import node_cost_at
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.sql import render


def silent_nodes(reader: Reader, since: datetime, until: datetime) -> dict[str, datetime | None]:
    """Those that had calls or a cost in the range and have reported no call since, each with its last call's end."""
    sql = render(template("statements/reported"), reader.snapshot, since, in_range=TimeRange(since).sql())
    last = {row["node"]: row["last_reported_at"] for row in reader.query(sql).to_pylist()}
    costs = reader.snapshot.controls(NodeCost)
    paid = {cost.node for cost in costs if since <= cost.valid_from < until or node_cost_at(costs, cost.node, since)}
    return {node: last.get(node) for node in sorted({*last, *paid}) if last.get(node, since) < until}
