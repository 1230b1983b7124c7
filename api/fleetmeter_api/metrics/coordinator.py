from fastapi import FastAPI
from prometheus_client.core import GaugeMetricFamily, Metric

from fleetmeter_control.coordinator import Coordinator
from fleetmeter_core.budgets import PARTS


async def collect(app: FastAPI) -> list[Metric]:
    coordinator: Coordinator = app.state.coordinator
    fleet = await coordinator.fleet_state()
    leading = GaugeMetricFamily("fleetmeter_coordinator", "Whether this API is the coordinator", coordinator.is_leading)
    caps = GaugeMetricFamily("fleetmeter_cap", "Calls that a remote credential may run at once", labels=["credential"])
    for status in fleet.credentials:
        caps.add_metric([status.credential], status.cap)
    nodes = GaugeMetricFamily(
        "fleetmeter_node_up", "Whether a node's proxy reports to the coordinator", labels=["node"]
    )
    for node in fleet.nodes:
        nodes.add_metric([node.node], node.alive)
    roles = GaugeMetricFamily("fleetmeter_role_up", "0 for a role that has died or stalled", labels=["role", "name"])
    clocks = GaugeMetricFamily(
        "fleetmeter_clock_offset_seconds", "How far a proxy's machine is ahead of the fleet's time", labels=["name"]
    )
    for role in fleet.roles:
        roles.add_metric([role.role, role.name], role.state == "up")
        if role.clock_offset_s is not None:
            clocks.add_metric([role.name], role.clock_offset_s)
    spent = GaugeMetricFamily("fleetmeter_budget_spent_ratio", "Spend over a tenant's limit", labels=["tenant", "per"])
    for row in (await coordinator.budget_rows()).to_pylist():
        # Budgets of jobs, users and keys would make labels without end.
        if not any(row[part] for part in PARTS):
            spent.add_metric([row["tenant"], row["per"]], float(row["spent"] / row["limit"]) if row["limit"] else 1)
    return [leading, caps, nodes, roles, clocks, spent]
