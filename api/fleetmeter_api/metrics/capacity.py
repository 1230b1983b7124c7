"""The verdicts as gauges. They read a week of calls, so a scrape gets the last ones while the next are worked out."""

import asyncio
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from time import monotonic

from fastapi import FastAPI
from prometheus_client.core import GaugeMetricFamily, Metric

from fleetmeter_core.capacity.evidence import VERDICTS
from fleetmeter_warehouse.reports.alert_evidence import VERDICT_SPAN
from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
from fleetmeter_warehouse.reports.capacity.retries import retries
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection

# Retries are few, so it takes longer to see a change in them.
RETRY_SPAN = timedelta(days=1)
# After working the gauges out, rest this many times as long as that took.
REST_FACTOR = 30
SCRAPE_WAIT_MAX_S = 1


@dataclass
class _Gauges:
    latest: list[Metric] = field(default_factory=list)
    due_at: float = -math.inf
    work: asyncio.Task[None] | None = None

    async def refresh(self, app: FastAPI) -> None:
        began = monotonic()
        try:
            self.latest = await app.state.reports.run(_metrics)
        finally:
            self.due_at = monotonic() + REST_FACTOR * (monotonic() - began)


async def collect(app: FastAPI) -> list[Metric]:
    if not hasattr(app.state, "capacity_gauges"):
        app.state.capacity_gauges = _Gauges()
    gauges: _Gauges = app.state.capacity_gauges
    if gauges.work is None and monotonic() >= gauges.due_at:
        gauges.work = asyncio.create_task(gauges.refresh(app))
        await asyncio.wait([gauges.work], timeout=SCRAPE_WAIT_MAX_S)
    if gauges.work and gauges.work.done():
        work, gauges.work = gauges.work, None
        if failure := work.exception():
            gauges.latest = []
            raise failure
    return gauges.latest


def _metrics(reader: Reader) -> list[Metric]:
    now, labels = datetime.now(UTC), ["node", "model"]
    verdicts = GaugeMetricFamily(
        "fleetmeter_node_verdict", "1 for the verdict on the last hour's calls", labels=[*labels, "verdict"]
    )
    slots = GaugeMetricFamily(
        "fleetmeter_node_recommended_slots", "The slots for an oversubscribed node", labels=labels
    )
    stopped = GaugeMetricFamily(
        "fleetmeter_retry_cache_stopped", "1 if retries stopped reusing the cache in the last day", labels=labels
    )
    for row in diagnosis(reader, TimeRange(now - VERDICT_SPAN)).to_pylist():
        for verdict in VERDICTS:
            verdicts.add_metric([row["node"], row["model"], verdict], int(verdict == row["verdict"]))
        if row["recommended_slots"]:
            slots.add_metric([row["node"], row["model"]], row["recommended_slots"])
    for cache in retries(reader, Selection(TimeRange(now - RETRY_SPAN)), labels).extras["caches"]:
        stopped.add_metric([cache["node"], cache["model"]], int(cache["cache"] == "stopped"))
    return [verdicts, slots, stopped]
