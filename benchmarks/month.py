"""A month of one call a second on a fast clock, through the spool and the embedded worker.

A commit every few seconds would take hours of CPU. So on every tenth day a stretch of commits comes at that pace, and
its cost is measured. Otherwise the worker reads the spool once for each `--round-s`.
"""

import functools
import os
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks import aged
from benchmarks.traffic import event_lines
from fleetmeter_streams import embedded
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from fleetmeter_warehouse.columns import DAY_US, integers
from fleetmeter_warehouse.summed import call_count
from tests.faults import roles
from tests.support.processes import fleetmeter

DAY_S = 86_400
MODEL = "smol"
# Three compactions and two checkpoints.
PACED_COMMITS, PACE_S = 100, 2
_CALLS_PER_RECORD = 1_000
# A long round looks like a backlog to the worker, which puts off maintenance until a pause.
_PAUSE_S = 5


@click.command()
@click.option("--days", default=30, show_default=True)
@click.option("--round-s", default=21_600, show_default=True)
def main(days, round_s):
    first_day = int(time.time()) // DAY_S - days - 1
    set_clock = fast_clock()
    set_clock(first_day * DAY_S)
    click.echo("| day | calls | files in use | files on disk | log files | log, MB | CPU of a commit, ms |")
    with tempfile.TemporaryDirectory() as folder:
        step = aged.begin(data := Path(folder, "fleetmeter-data"), MODEL)
        logs = functools.partial(spool_partitions, data / "spool")
        with SpoolWriter(data / "spool") as spool:
            for day in range(1, days + 1):
                start_s, is_measured = (first_day + day - 1) * DAY_S, day in (1, days) or day % 10 == 0
                paced = range(start_s + DAY_S // 2 + 2 * _PAUSE_S, start_s + DAY_S, PACE_S)[
                    : PACED_COMMITS * is_measured
                ]
                rounds = sorted({*range(start_s + round_s, start_s + DAY_S, round_s), *paced, start_s + DAY_S})
                cpu_s = 0
                for at_s, lines in zip(rounds, calls_by_round(start_s, rounds), strict=True):
                    set_clock(at_s)
                    for first in range(0, len(lines), _CALLS_PER_RECORD):
                        spool.append(aged.NODE, b"".join(lines[first : first + _CALLS_PER_RECORD]))
                    began_s = time.process_time()
                    embedded._read_batch(step, logs())
                    if at_s not in paced:
                        set_clock(at_s + _PAUSE_S)
                    while step.tend():
                        pass
                    cpu_s += (time.process_time() - began_s) * (at_s in paced)
                if is_measured:
                    report(day, step.ledger, cpu_s / PACED_COMMITS)
        embedded.drain(step, logs)
        assert call_count(step.ledger.snapshot()) == days * DAY_S
        click.echo(fleetmeter("verify", cwd=folder, timeout_s=600).stdout)


def fast_clock():
    """Return a function that sets the time. Files get theirs when they are flushed, which this does instead."""
    true_s, true_monotonic = time.time, time.monotonic
    began_s = None
    roles._bend_clock()

    def set_clock(at_s):
        nonlocal began_s
        began_s = began_s or at_s
        roles.machine = roles.machine._replace(clock_offset_s=at_s - true_s())

    time.monotonic = lambda: true_monotonic() + (time.time() - began_s)
    os.fsync = lambda file: os.utime(file, (time.time(),) * 2)
    return set_clock


def calls_by_round(start_s, rounds):
    calls = aged.calls_of(MODEL, start_s * 10**6, DAY_US, DAY_S)
    lines, ends = event_lines(calls), np.searchsorted(integers(calls["ended_at"]), np.array(rounds) * 10**6).tolist()
    return (lines[first:end] for first, end in zip([0, *ends], ends, strict=False))


def report(day, ledger, commit_s):
    snapshot, root = ledger.snapshot(), Path(ledger.storage.root)
    log = list(root.glob("_delta_log/*"))
    counts = day, call_count(snapshot), len(snapshot.all_files()), len(list(root.glob("kind=*/*/*"))), len(log)
    log_mb = sum(path.stat().st_size for path in log) / 1e6
    click.echo(f"| {' | '.join(f'{count:,}' for count in counts)} | {log_mb:.2f} | {commit_s * 1000:.0f} |")


if __name__ == "__main__":
    main()
