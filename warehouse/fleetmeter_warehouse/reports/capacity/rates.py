"""A server's rates of work, by the same fit that splits its GPU cost."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fleetmeter_core.capacity.verdicts import CALLS_MIN
from fleetmeter_core.work import Work
from fleetmeter_warehouse.columns import codes, integers
from fleetmeter_warehouse.gpu.fit import fit_work
from fleetmeter_warehouse.gpu.runs import RUN_COLUMNS, runs_of
from fleetmeter_warehouse.reports.capacity.queries import CallWindow, fetch_windows
from fleetmeter_warehouse.reports.reader import Reader

# More calls than this barely move the rates.
FITTED_CALLS_MAX = 1500


class FittedServer(NamedTuple):
    rates: Work
    # The sum over the calls that were fitted.
    work: Work


def fitted_servers(reader: Reader, windows: Sequence[CallWindow]) -> list[FittedServer | None]:
    """One for each window. None where too few calls say where their prompt ended and their reply began."""
    found: list[FittedServer | None] = [None] * len(windows)
    calls = fetch_windows(reader, "latest", windows, {"columns": ", ".join(RUN_COLUMNS)}, calls_max=FITTED_CALLS_MAX)
    if not len(calls):
        return found
    runs = runs_of(calls, codes(calls["server"]))
    rates = fit_work(runs).rates
    timed = np.bincount(runs.server, runs.has_first & runs.weighable & (runs.work.steps > 0))
    sums = [np.bincount(runs.server, amounts) for amounts in runs.work]
    for server, index in enumerate(np.unique(integers(calls["server"]))):
        if timed[server] >= CALLS_MIN:
            found[index] = FittedServer(*(Work(*(float(kind[server]) for kind in each)) for each in (rates, sums)))
    return found


def start_of_last_calls(periods: Iterable[tuple[int, int]]) -> int:
    """Given each period's start and its calls, the latest start that has enough calls after it for a fit."""
    start_us = total = 0
    for start_us, calls in sorted(periods, reverse=True):  # noqa: B007
        if (total := total + calls) >= FITTED_CALLS_MAX:
            break
    return start_us
