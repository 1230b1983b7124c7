"""A topic full of calls, and running a contender on it."""

import asyncio
import json
import sys
from datetime import timedelta
from pathlib import Path

import pyarrow.compute as pc

from benchmarks import traffic
from fleetmeter_core.quantities import SECONDS, TOKEN_COUNTS
from fleetmeter_core.records import Record
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_core.tariff import MILLION, PICOS_PER_UNIT, Circumstances, Layer, Tariff
from fleetmeter_transport.kafka import Topic
from fleetmeter_transport.shipper import publish
from tests.support.processes import run

# As dense as a fleet of 50 million calls a month: about 12 calls in each minute of a model on a node.
MONTHLY_CALLS = 50_000_000
# The topic's calls follow those of the stored ledgers.
SINCE = traffic.START + timedelta(days=traffic.DAYS)


def fill(broker, *, calls, calls_per_record):
    """Create a topic that holds that many calls, keyed by node, and return the task of draining it."""
    settings = KafkaSettings(servers=broker.address, topic=broker.new_topic_name())

    async def send():
        remaining = calls
        async with Topic(settings) as topic:
            for table in traffic.call_tables(MONTHLY_CALLS, rows_max=100_000):
                await publish(topic, _records(table.slice(0, remaining), calls_per_record))
                if (remaining := remaining - len(table)) <= 0:
                    return

    asyncio.run(send())
    tariffs = {
        price.model: Tariff([Layer(price, PICOS_PER_UNIT)], Circumstances(price.valid_from)) for price in traffic.PRICES
    }
    rates = {
        model: [tariff.rate(meter) // MILLION for meter in (SECONDS, *TOKEN_COUNTS)]
        for model, tariff in tariffs.items()
    }
    picos_per_unit = {model: [time, plain, cached, out] for model, (time, plain, cached, _, out) in rates.items()}
    where = {"broker": broker.address, "topic": settings.topic}
    return {**where, "calls": calls, "since": SINCE.isoformat(), "picos_per_unit": picos_per_unit}


def contend(script, task, output, *, python=sys.executable, **options):
    """What the script measured of itself, from the end of its imports on."""
    task = json.dumps({**task, "output": str(output), **options})
    # As the `worker` command sets it.
    env = {"ARROW_DEFAULT_MEMORY_POOL": "system"} if script == "with_fleetmeter.py" else {}
    printed = run(python, Path(__file__).with_name(script), task, env=env, timeout_s=1800).stdout
    return json.loads(printed.splitlines()[-1])


def _records(table, calls_per_record):
    for name in ("sent_at", "ended_at"):
        table = table.set_column(table.column_names.index(name), name, pc.add(table[name], SINCE - traffic.START))
    for node in traffic.NODES:
        lines = traffic.event_lines(table.filter(pc.equal(table["node"], node)))
        for start in range(0, len(lines), calls_per_record):
            yield Record(node, b"".join(lines[start : start + calls_per_record]))
