"""Which calls the ledger lacks, by the spools' own counts."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fleetmeter_core.events.finance import ClosedMonth
from fleetmeter_core.text import counted
from fleetmeter_warehouse.catalog import view_sql
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.sql import open_duckdb, render

_UNCLOSED = """
SELECT node, max(ended_at) AS since FROM {spool_count}
GROUP BY node, record_key, opened_at
HAVING NOT arg_max(spool_closed, (end_call, spool_closed))
"""


@dataclass(frozen=True)
class Gap:
    node: str
    # None, like `until`, where the spool has fallen silent, so that nobody knows what it wrote.
    calls: int | None
    since: datetime
    until: datetime | None

    def __str__(self) -> str:
        since = f"{self.since:%Y-%m-%d %H:%M:%S}"
        if self.calls is None:
            return f"Node {self.node!r} has not reported since {since} UTC, and did not stop. It may still hold calls."
        return (
            f"Node {self.node!r} wrote {counted(self.calls, 'call')} between {since} and "
            f"{self.until:%Y-%m-%d %H:%M:%S} UTC that the ledger lacks."
        )


def gaps_in(snapshot: Snapshot, since: datetime | None, until: datetime) -> list[Gap]:
    """The calls of the range that are missing, and the nodes that have not reported up to its end."""
    lost = (gap for gap in lost_calls(snapshot, since) if gap.since < until)
    return [*lost, *silent_spools(snapshot, until)]


def lost_calls(snapshot: Snapshot, since: datetime | None = None) -> list[Gap]:
    rows = _query(snapshot, f"FROM {view_sql('gaps', snapshot)} ORDER BY since, node")
    return [Gap(**row) for row in rows if since is None or row["until"] >= since]


def silent_spools(snapshot: Snapshot, until: datetime) -> list[Gap]:
    """Closing the month in which a spool fell silent has given it up, or a node that died would be named for ever."""
    unclosed = render(_UNCLOSED, snapshot)
    silent = [row for row in _query(snapshot, f"{unclosed} ORDER BY since") if row["since"] < until]
    closings = snapshot.controls(ClosedMonth) if silent else []
    by_node: dict[str, Gap] = {}
    for row in silent:
        if not any(closing.since <= row["since"] < closing.until for closing in closings):
            by_node.setdefault(row["node"], Gap(**row, calls=None, until=None))
    return list(by_node.values())


def _query(snapshot: Snapshot, sql: str) -> list[dict[str, Any]]:
    if not snapshot.files("spool_count"):
        return []
    with open_duckdb(snapshot.store.storage) as connection:
        rows: list[dict[str, Any]] = connection.sql(sql).to_arrow_table().to_pylist()
    return rows
