import time
import uuid
from datetime import timedelta

import job
from quixstreams import Application

started_cpu_s = time.process_time()
app = Application(
    job.TASK["broker"],
    consumer_group=uuid.uuid4().hex,
    auto_offset_reset="earliest",
    state_dir=job.TASK["output"] + ".state",
    use_changelog_topics=False,
    loglevel="ERROR",
)
calls = app.dataframe(app.topic(job.TASK["topic"], value_deserializer="bytes", key_deserializer="bytes"))
calls = calls.apply(job.priced_calls, expand=True)
minutes = {}
seen = 0


def count(call):
    global seen
    seen += 1
    if seen == job.TASK["calls"]:
        app.stop()


def add_to_model(by_key, call):
    by_key[call[0]] = job.add(by_key[call[0]], call[2]) if call[0] in by_key else call[2]
    return by_key


def keep(window):
    for key, sums in window["value"].items():
        minutes[key, window["start"] // 60_000] = sums


calls = calls.update(count)
if job.TASK["windows"]:
    # A window belongs to the message's key, the node. Its models share it, which saves a trip through another topic.
    timed = calls.set_timestamp(lambda call, *_: int(call[1].timestamp() * 1000))
    windows = timed.tumbling_window(timedelta(minutes=1)).reduce(add_to_model, lambda call: add_to_model({}, call))
    # `final` would never emit each node's last minute.
    windows.current().update(keep)
else:
    calls.update(lambda call: job.fold_plainly(minutes, call))
app.run()
job.finish(((*window, sums) for window, sums in minutes.items()), started_cpu_s)
