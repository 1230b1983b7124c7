"""The limit: fetch and decode, and nothing else."""

import asyncio
import json
import time

import job
from aiokafka import AIOKafkaConsumer


async def drain():
    options = {"auto_offset_reset": "earliest", "max_partition_fetch_bytes": 4 * 2**20}
    events = 0
    async with AIOKafkaConsumer(job.TASK["topic"], bootstrap_servers=job.TASK["broker"], **options) as consumer:
        while events < 2 * job.TASK["calls"]:
            for records in (await consumer.getmany(timeout_ms=1000, max_records=2000)).values():
                events += sum(len(job.decode_lines(record.value)) for record in records)


started_cpu_s = time.process_time()
asyncio.run(drain())
print(json.dumps({"cpu_s": time.process_time() - started_cpu_s}))
