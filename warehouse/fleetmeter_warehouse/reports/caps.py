"""How caps changed, and the throttles that changed them."""

from typing import Literal

import pyarrow as pa

from fleetmeter_warehouse.catalog import view_sql
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.sql import render

Bucket = Literal["minute", "hour", "day"]


def cap_history(reader: Reader, period: TimeRange) -> pa.Table:
    sql = render(
        template("cap_history"),
        reader.snapshot,
        caps=view_sql("caps", reader.snapshot, until=period.until),
        before_end=TimeRange(until=period.until).sql("changed_at"),
        in_range=period.sql("changed_at"),
    )
    return reader.query(sql)


def throttle_counts(reader: Reader, period: TimeRange, bucket: Bucket) -> pa.Table:
    throttles = view_sql("throttles", reader.snapshot, period.since, period.until)
    sql = render(template("throttles"), reader.snapshot, throttles=throttles, in_range=period.sql())
    return reader.query(sql, {"bucket": bucket, "zone": period.zone.key})
