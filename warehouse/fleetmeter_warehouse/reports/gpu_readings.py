"""What the cards themselves measured on each node: energy, utilization, and work that no call accounts for."""

from dataclasses import dataclass
from datetime import date, timedelta

import pyarrow as pa

from fleetmeter_core.events.finance import ServerGpus
from fleetmeter_core.events.samples import WORKING_UTILIZATION_MIN
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.sql import render, scan
from fleetmeter_warehouse.summed import summed_days

# Files go by when their rows ended. A sample or a call that ends this long after a range may have begun in it.
REACH = timedelta(days=1)
# A reading shows work this long after it was done. A DCGM exporter collects every 30 s, and is asked every 5.
LAG_US = {"dcgm_lag_us": 36_000_000, "lag_us": 2_000_000}

_HEADS = pa.schema([("node", pa.string()), ("head", pa.string())])


@dataclass(frozen=True)
class Readings:
    """None is a figure that no card gave."""

    kwh: float | None
    # The mean over `sampled_gpu_seconds`, from 0 to 1.
    utilization: float | None
    sampled_gpu_seconds: float
    # Work beyond the time in which the node had any call, so the least that went round the meter.
    unmetered_gpu_seconds: float | None


def node_readings(reader: Reader, period: TimeRange, *, daily: bool) -> dict[tuple[date | None, str], Readings]:
    """By day of the billing zone, or None, and by node, while it had a cost.

    A sample at an end of the range counts in proportion.
    """
    snapshot = reader.snapshot
    files = sample_files(snapshot, "gpu_sample", period)
    if not files:
        return {}
    first, last = min(file.first_us for file in files), max(file.last_us for file in files)
    calls = snapshot.files("call", from_microseconds(first) - REACH, from_microseconds(last) + REACH)
    sql = render(
        template("gpu_readings"),
        snapshot,
        samples=scan(snapshot, "gpu_sample", files),
        calls=scan(snapshot, "call", calls),
    )
    parameters = {
        "since_us": to_microseconds(period.since) if period.since else None,
        "until_us": to_microseconds(period.until) if period.until else None,
        "zone": snapshot.billing.timezone if daily else None,
        "working_min": WORKING_UTILIZATION_MIN,
        "summed_days": sorted(summed_days(snapshot) & {file.day for file in files}),
    }
    heads = [{"node": record.node, "head": record.head} for record in snapshot.controls(ServerGpus) if record.head]
    rows = reader.fetch(sql, parameters | LAG_US, heads=pa.Table.from_pylist(heads, _HEADS)).to_pylist()
    return {(row["day"], row["node"]): Readings(**row["readings"]) for row in rows}


def sample_files(snapshot: Snapshot, kind: str, period: TimeRange) -> list[DataFile]:
    """The files with samples of that kind that may overlap the range."""
    return snapshot.files(kind, period.since, period.until and period.until + REACH)
