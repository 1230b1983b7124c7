from datetime import UTC, datetime

from fastapi import FastAPI
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fleetmeter_api.pipeline import Pipeline


async def collect(app: FastAPI) -> list[Metric]:
    pipeline: Pipeline = await app.state.pipeline.look()
    records = GaugeMetricFamily("fleetmeter_lag_records", "Records in Kafka that the ledger lacks", labels=["log"])
    stalls = GaugeMetricFamily("fleetmeter_stalled_seconds", "How long waiting events have not moved", labels=["log"])
    for lag in pipeline.lags:
        stalls.add_metric([lag.log], lag.stalled_s)
        if lag.unit == "records":
            records.add_metric([lag.log], lag.waiting)
    commit_age_s = (datetime.now(UTC) - pipeline.snapshot.committed_at).total_seconds()
    metrics = [
        records,
        stalls,
        GaugeMetricFamily("fleetmeter_pipeline_stuck", "1 while events cannot move", pipeline.problem is not None),
        GaugeMetricFamily(
            "fleetmeter_spool_bytes", "What waits in the spool of the API's folder", pipeline.spool_bytes
        ),
        GaugeMetricFamily("fleetmeter_commit_age_seconds", "Time since the ledger last changed", commit_age_s),
        CounterMetricFamily("fleetmeter_rejects", "Lines that were set aside", pipeline.reject_count),
    ]
    if app.state.settings.kafka.servers:
        metrics.append(GaugeMetricFamily("fleetmeter_kafka_up", "Whether Kafka answers", pipeline.kafka_error is None))
    return metrics
