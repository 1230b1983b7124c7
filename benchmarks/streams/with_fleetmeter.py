"""The real worker, into the ledger in TASK["output"], with any compaction that the backlog leaves due."""

import json
import resource
import threading
import time

import job

from fleetmeter_core.price_book import to_picos
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.kafka.app import run_on_kafka
from fleetmeter_streams.step import Step
from fleetmeter_warehouse.catalog import connect

started_cpu_s = time.process_time()
kafka = KafkaSettings(servers=job.TASK["broker"], topic=job.TASK["topic"])
step = Step(Settings(data=job.TASK["output"], kafka=kafka))
run_on_kafka(step, kafka, threading.Event(), drain=True)
step.settle()
result = {
    "cpu_s": time.process_time() - started_cpu_s,
    "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
}
with connect(step.ledger.snapshot()) as books:
    since = f">= '{job.TASK['since']}'"
    [(minutes,)] = books.sql(f"SELECT count(*) FROM node_speed WHERE minute {since}").fetchall()
    sums = "count(*), sum(input_tokens), sum(output_tokens), sum(cost)"
    [(*counts, cost)] = books.sql(f"SELECT {sums} FROM calls WHERE ended_at {since}").fetchall()
print(json.dumps(result | {"totals": [minutes, *counts, to_picos(cost)]}))
