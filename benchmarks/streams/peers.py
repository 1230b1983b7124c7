"""Fleetmeter, Bytewax and Quix Streams drain the same Kafka topic: calls per CPU-second, compaction included.

python -m benchmarks.streams.peers [--calls 1000000] [--rounds 2]
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import traffic
from benchmarks.streams.topic import contend, fill
from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.settings import Settings
from fleetmeter_streams.step import Sender, Step
from tests.support.processes import run
from tests.support.services import Broker
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached, conda_program

PEERS = ("bytewax[kafka]==0.21.1", "quixstreams==3.28.2")
CONTENDERS = {
    "Fleetmeter": ("with_fleetmeter.py", None),
    "Bytewax, windows": ("with_bytewax.py", True),
    "Quix Streams, windows": ("with_quix.py", True),
    "Bytewax, plain fold": ("with_bytewax.py", False),
    "Quix Streams, plain fold": ("with_quix.py", False),
    "aiokafka and decoding": ("with_aiokafka.py", None),
}


def peers_python():
    def install(folder):
        # The newest Python that Bytewax has a build for.
        run(conda_program("python=3.12", "python"), "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", *PEERS, "msgspec", "pyarrow", timeout_s=DOWNLOAD_TIMEOUT_S)

    return cached("stream-peers", install) / "bin/python"


def race(task, folder, names, rounds):
    """The contenders take turns, since the machine's speed drifts."""
    rates, totals = defaultdict(list), set()
    for turn, name in enumerate(names * rounds):
        script, windows = CONTENDERS[name]
        output = folder / f"{task['topic']}-{turn}"
        if name == "Fleetmeter":
            Step(Settings(data=str(output))).store([encode_lines(traffic.PRICES)], Sender.named("benchmark"))
        result = contend(
            script, task, output, python=sys.executable if windows is None else peers_python(), windows=windows
        )
        rates[name].append(task["calls"] / result["cpu_s"])
        if "totals" in result:
            totals.add(tuple(result["totals"]))
        if len(totals) > 1:
            sys.exit(f"{name} reached other totals: {totals}")
    return rates, totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--per-record", type=int, nargs="+", default=[1, 100])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch, "kafka")) as broker:
        for calls_per_record in options.per_record:
            task = fill(broker, calls=options.calls, calls_per_record=calls_per_record)
            rates, totals = race(task, Path(scratch), options.only, options.rounds)
            print(f"\n{calls_per_record} a record. Minutes, calls, tokens in and out, picos: {totals}")
            for name, runs in rates.items():
                print(f"  {name:26} {statistics.mean(runs):9,.0f}   ({min(runs):,.0f} to {max(runs):,.0f})", flush=True)


if __name__ == "__main__":
    main()
