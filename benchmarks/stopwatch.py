"""A `fleetmeter` command's time and peak memory."""

import json
import sys
from typing import NamedTuple

from tests.support.processes import run

# A child's peak memory starts from its parent's, so a small process stands between the benchmark and the command.
_LAUNCHER = """
import os, sys, time
began = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(f"\\n{[time.monotonic() - began, peak_mb]}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timed(NamedTuple):
    output: str
    seconds: float
    peak_mb: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_mb:,.0f} MB"


def timed(folder, *arguments):
    command = (sys.executable, "-m", "fleetmeter", *arguments)
    printed = run(sys.executable, "-c", _LAUNCHER, *command, cwd=folder, timeout_s=3600).stdout
    output, _, figures = printed.rstrip().rpartition("\n")
    return Timed(output, *json.loads(figures))
