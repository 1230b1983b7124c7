import time
from datetime import UTC, datetime, timedelta

import bytewax.operators as op
import job
from bytewax.connectors.kafka import KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.operators.windowing import EventClock, TumblingWindower, fold_window
from bytewax.testing import TestingSink, run_main

started_cpu_s = time.process_time()
flow = Dataflow("meter")
messages = op.input("read", flow, KafkaSource([job.TASK["broker"]], [job.TASK["topic"]], tail=False))
calls = op.flat_map("price", messages, lambda message: job.priced_calls(message.value))
keyed = op.key_on("key", calls, lambda call: call[0])
out = []
if job.TASK["windows"]:
    clock = EventClock(lambda call: call[1], wait_for_system_duration=timedelta(seconds=60))
    windower = TumblingWindower(length=timedelta(minutes=1), align_to=datetime(1970, 1, 1, tzinfo=UTC))
    windows = fold_window(
        "minutes",
        keyed,
        clock,
        windower,
        job.nothing,
        lambda sums, call: job.add(sums, call[2]),
        job.add,
        ordered=False,
    )
    op.output("write", windows.down, TestingSink(out))
    run_main(flow)
    job.finish(((key, minute, sums) for key, (minute, sums) in out), started_cpu_s)
else:

    def fold(minutes, call):
        job.fold_plainly(minutes, call)
        return minutes

    op.output("write", op.fold_final("minutes", keyed, dict, fold), TestingSink(out))
    run_main(flow)
    job.finish(((*window, sums) for _, minutes in out for window, sums in minutes.items()), started_cpu_s)
