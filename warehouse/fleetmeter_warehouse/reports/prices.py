"""The price list, and the calls that prices bear on."""

from collections.abc import Collection
from datetime import datetime

import pyarrow as pa

from fleetmeter_core.pricing import Scope
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.sql import render


def calls_before(reader: Reader, scopes: Collection[Scope], until: datetime) -> tuple[int, datetime | None]:
    """How many calls in these scopes ended before `until`, and when the first did."""
    table = pa.Table.from_pylist([s._asdict() for s in scopes], pa.schema(dict.fromkeys(Scope._fields, pa.string())))
    query = render(template("calls_in_scopes"), reader.snapshot, None, until)
    [row] = reader.query(query, {"until": until}, scopes=table).to_pylist()
    return row["calls"], row["first_at"]
