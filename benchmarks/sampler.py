"""The sampler's energy against the counter, and what it costs the process that it runs in.

python -m benchmarks.sampler [SECONDS]

Eight stand-ins for cards change their power at random. Half of them have no energy counter, so theirs comes from power.
"""

import random
import sys
import tempfile
import time

from fleetmeter_producers.sampler import sampling
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.support.books import Books
from tests.support.nvml import Card, driver
from tests.support.processes import free_port


def main(seconds=60):
    luck = random.Random(0)
    cards = [Card(f"GPU-{index}", lacks=("GetTotalEnergyConsumption",) * (index >= 4)) for index in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        books = Books(folder, upstream=[{"name": "absent", "url": f"http://127.0.0.1:{free_port()}"}])
        with driver(*cards), sampling(lambda: books.settings):
            began_s, began_cpu_s, before = time.monotonic(), time.process_time(), [card.joules() for card in cards]
            while time.monotonic() < began_s + seconds:
                luck.choice(cards).draw(*luck.choice([(70, 0), (luck.uniform(300, 700), 95)]))
                time.sleep(0.2)
            counted = [card.joules() - joules for card, joules in zip(cards, before, strict=True)]
        cpu_s = time.process_time() - began_cpu_s
        drain(books.step, lambda: spool_partitions(books.settings.spool_dir))
        sampled = [
            joules for (joules,) in books.rows("SELECT sum(energy_joules) FROM gpu_samples GROUP BY gpu ORDER BY gpu")
        ]
        samples = books.value("SELECT count(*) FROM gpu_samples")
    print(f"{samples} samples in {seconds} s, with {cpu_s / seconds:.2%} of a core")
    for name, part in (("By the counter", slice(4)), ("By power", slice(4, 8))):
        found, true = sum(sampled[part]), sum(counted[part])
        print(f"{name:15} sampled {found:9,.0f} J, used {true:9,.0f} J ({found / true - 1:+.2%})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
