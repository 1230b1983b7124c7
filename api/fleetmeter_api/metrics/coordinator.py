import time
from datetime import datetime

from fastapi import FastAPI
from prometheus_client.core import GaugeMetricFamily, Metric

from fleetmeter_control.coordinator.service import Coordinator


async def collect(app: FastAPI) -> list[Metric]:
    coordinator: Coordinator = app.state.coordinator
    caps = GaugeMetricFamily("fleetmeter_cap", "Calls that a remote credential may run at once", labels=["credential"])
    for status in coordinator.fleet.credentials():
        caps.add_metric([status.credential], status.cap)
    nodes = GaugeMetricFamily(
        "fleetmeter_node_up", "Whether a node's proxy reports to the coordinator", labels=["node"]
    )
    for node in coordinator.fleet.nodes(time.monotonic()):
        nodes.add_metric([node.node], node.alive)
    spent = GaugeMetricFamily("fleetmeter_budget_spent_ratio", "Spend over a tenant's limit", labels=["tenant", "per"])
    today = datetime.now(coordinator.balances.zone).date()
    # Clients name their jobs, so budgets of jobs would make labels without end.
    for budget in coordinator.policy.budgets:
        if budget.job is None and (balance := coordinator.balances.of(budget, today)):
            spent.add_metric([budget.tenant, budget.per], balance.spent / budget.limit_picos if budget.limit else 1)
    return [caps, nodes, spent]
