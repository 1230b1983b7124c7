"""A statement as a file."""

import io
from typing import Literal
from zoneinfo import ZoneInfo

import pyarrow.parquet as pq

from fleetmeter_core.events.finance import Idle
from fleetmeter_warehouse.reports.formats import to_csv, to_json
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters, parse_by
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown, break_down
from fleetmeter_warehouse.reports.statements.focus import focus_rows
from fleetmeter_warehouse.reports.statements.rows import exported_rows
from fleetmeter_warehouse.reports.statements.statement import statement
from fleetmeter_warehouse.reports.statements.workings import with_workings
lazy from fleetmeter_warehouse.reports.statements.workbook import workbook

Format = Literal["csv", "xlsx", "parquet", "focus", "json"]

# No column holds a time that a zone could change.
_ZONE = ZoneInfo("UTC")


def export(
    reader: Reader, filters: Filters, month: str, file_format: Format, by: str = "", idle: Idle | None = None
) -> tuple[bytes, Breakdown]:
    """The file, and the lines that it has. `by` is as a user gives it."""
    keys, stated = parse_by(by), statement(reader, month)
    if file_format == "xlsx":
        return workbook(breakdown := break_down(reader, with_workings(reader, stated), keys, filters), idle), breakdown
    breakdown = break_down(reader, stated, keys, filters)
    rows = (focus_rows if file_format == "focus" else exported_rows)(breakdown, idle)
    if file_format == "parquet":
        pq.write_table(rows, output := io.BytesIO())
        return output.getvalue(), breakdown
    return (to_json if file_format == "json" else to_csv)(rows, _ZONE), breakdown


def file_name(month: str, file_format: Format) -> str:
    return f"fleetmeter-{month}-focus.csv" if file_format == "focus" else f"fleetmeter-{month}.{file_format}"
