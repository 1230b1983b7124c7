"""Metering for fleets of LLM servers."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb

__all__ = ["connect"]


def connect(
    data: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None
) -> "duckdb.DuckDBPyConnection":
    """A DuckDB connection with the views, which sees the ledger as it is now for as long as it is open.

    `data` and `config` default as the commands' options do. Nothing done in the connection changes the ledger.

    >>> fleetmeter.connect("fleetmeter-data").sql("SELECT tenant, sum(cost) FROM calls GROUP BY tenant").show()
    """
    # Every command imports this module, the proxy too, and must not pay for DuckDB.
    from fleetmeter.config import load_settings
    from fleetmeter.ledgers import open_views

    return open_views(load_settings(data=os.fspath(data or ""), config=os.fspath(config or "")))
