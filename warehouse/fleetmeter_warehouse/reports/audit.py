"""Who changed what, when and why."""

import pyarrow as pa

from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_warehouse.catalog import view_sql
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import check_choices
from fleetmeter_warehouse.sql import render


def audit(
    reader: Reader,
    period: TimeRange,
    type_: str | None = None,
    actor: str | None = None,
    search: str | None = None,
) -> pa.Table:
    """The changes that were made in the range, in the order in which they hold."""
    check_choices("type", [type_] if type_ else [], list(CONTROL_TYPES))
    changes = view_sql("audit", reader.snapshot)
    sql = render(template("audit"), reader.snapshot, changes=changes, in_range=period.sql("made_at"))
    return reader.query(sql, {"type": type_, "actor": actor, "search": search})
