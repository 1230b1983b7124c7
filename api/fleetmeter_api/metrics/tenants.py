"""Each tenant's spend and tokens in this billing month. They are gauges, since a corrected price can lower a sum."""

from collections import Counter, defaultdict
from datetime import datetime

from fastapi import FastAPI
from prometheus_client.core import GaugeMetricFamily, Metric

from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.rollups import TOKENS

# Without keys a client names its own tenant, so their number has no bound.
TENANTS_MAX = 100
OTHERS = "(other)"

_MEASURES = ("cost", "calls", *TOKENS)


async def collect(app: FastAPI) -> list[Metric]:
    metrics: list[Metric] = await app.state.reports.run(_metrics)
    return metrics


def _metrics(reader: Reader) -> list[Metric]:
    billing = reader.snapshot.billing
    month_start = datetime.now(billing.zone).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    rows = totals(reader, Selection(TimeRange(month_start)), ["tenant"], None, _MEASURES)
    sums = defaultdict[str, Counter[str]](Counter)
    ranked = rows.sort_by([("cost", "descending"), ("calls", "descending"), ("tenant", "ascending")])
    for rank, row in enumerate(ranked.select(["tenant", *_MEASURES]).to_pylist()):
        tenant = row.pop("tenant")
        sums[tenant if rank < TENANTS_MAX else OTHERS].update(row)

    cost = GaugeMetricFamily("fleetmeter_tenant_cost", "This month's charges", labels=["tenant", "currency"])
    calls = GaugeMetricFamily("fleetmeter_tenant_calls", "This month's calls", labels=["tenant"])
    tokens = GaugeMetricFamily("fleetmeter_tenant_tokens", "This month's tokens", labels=["tenant", "kind"])
    for tenant, total in sums.items():
        cost.add_metric([tenant, billing.currency], float(total["cost"]))
        calls.add_metric([tenant], total["calls"])
        for kind in TOKENS:
            tokens.add_metric([tenant, kind.removesuffix("_tokens")], total[kind])
    return [cost, calls, tokens]
