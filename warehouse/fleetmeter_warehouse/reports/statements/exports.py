"""A statement as a file."""

import io
from typing import Literal
from zoneinfo import ZoneInfo

import pyarrow.parquet as pq

from fleetmeter_warehouse.reports.formats import to_csv, to_json
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown
from fleetmeter_warehouse.reports.statements.focus import focus_rows
from fleetmeter_warehouse.reports.statements.rows import Idle, statement_rows
from fleetmeter_warehouse.reports.statements.workbook import workbook

Format = Literal["csv", "xlsx", "parquet", "focus", "json"]

# No column holds a time that a zone could change.
_ZONE = ZoneInfo("UTC")


def export(breakdown: Breakdown, file_format: Format, idle: Idle = "line") -> bytes:
    if file_format == "xlsx":
        return workbook(breakdown, idle)
    rows = (focus_rows if file_format == "focus" else statement_rows)(breakdown, idle)
    if file_format == "parquet":
        pq.write_table(rows, output := io.BytesIO())
        return output.getvalue()
    return (to_json if file_format == "json" else to_csv)(rows, _ZONE)


def file_name(month: str, file_format: Format) -> str:
    return f"fleetmeter-{month}-focus.csv" if file_format == "focus" else f"fleetmeter-{month}.{file_format}"
