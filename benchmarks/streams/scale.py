"""The worker's rate and memory on a long backlog, with a small and a large ledger behind it; and an idle `up`.

python -m benchmarks.streams.scale [--stored 5000000 50000000] [--calls 2000000]
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import traffic
from benchmarks.streams.topic import contend, fill
from tests.support.processes import fleetmeter_daemon, free_port
from tests.support.services import Broker

IDLE_S = 20


def linked_copy(stored, folder):
    """The ledger's files never change, so a copy can share them."""
    shutil.copytree(traffic.ledger_of(stored).data_dir / "ledger", folder / "ledger", copy_function=os.link)
    return folder


def idle_share_of_a_core(data, *options):
    proxy_port, api_port = free_port(), free_port()
    ports = ("--proxy-port", proxy_port, "--api-port", api_port)
    upstream = ("--upstream", f"http://127.0.0.1:{free_port()}")
    with fleetmeter_daemon("up", "--data", data, *upstream, *ports, *options, cwd=data) as up:
        up.wait_for_url(f"http://127.0.0.1:{api_port}/healthz")
        time.sleep(6)
        processes = [psutil.Process(up.pid), *psutil.Process(up.pid).children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(IDLE_S)
        return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / IDLE_S


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--calls", type=int, default=2_000_000)
    options = parser.parse_args()
    beside_the_ledgers = traffic.ledger_of(options.stored[0]).data_dir.parent
    with tempfile.TemporaryDirectory(dir=beside_the_ledgers) as scratch, Broker(Path(scratch, "kafka")) as broker:
        task = fill(broker, calls=options.calls, calls_per_record=1)
        for stored in options.stored:
            data = linked_copy(stored, Path(scratch, str(stored)))
            result = contend("with_fleetmeter.py", task, data)
            assert result["totals"][1] == options.calls
            rate = options.calls / result["cpu_s"]
            print(f"{stored:>11,} stored: {rate:,.0f} calls a CPU-second, peak {result['peak_mb']:.0f} MB", flush=True)
        print(f"Idle `up`, embedded: {idle_share_of_a_core(data):.1%} of a core")
        print(f"Idle `up`, on Kafka: {idle_share_of_a_core(data, '--kafka', broker.address):.1%} of a core")


if __name__ == "__main__":
    main()
