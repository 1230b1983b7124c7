"""Why lines were set aside, and the latest of them."""

import pyarrow as pa

from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.sql import render


def rejects_by_reason(reader: Reader, period: TimeRange, limit: int) -> pa.Table:
    return _query("rejects_by_reason", reader, period, limit=limit)


def latest_rejects(reader: Reader, period: TimeRange, limit: int, search: str = "") -> pa.Table:
    return _query("rejects_latest", reader, period, limit=limit, search=search)


def _query(name: str, reader: Reader, period: TimeRange, **parameters: object) -> pa.Table:
    sql = render(template(name), reader.snapshot, period.since, period.until, in_range=period.sql("rejected_at"))
    return reader.query(sql, parameters)
