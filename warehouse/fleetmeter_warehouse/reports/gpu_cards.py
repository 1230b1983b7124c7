"""What each card measured."""

import pyarrow as pa

from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.sql import render, scan


def gpu_cards(reader: Reader, period: TimeRange, node: str | None) -> pa.Table:
    snapshot = reader.snapshot
    samples = scan(snapshot, "gpu_sample", snapshot.files("gpu_sample", period.since, period.until))
    return reader.query(render(template("gpu_cards"), snapshot, samples=samples, in_range=period.sql()), {"node": node})
