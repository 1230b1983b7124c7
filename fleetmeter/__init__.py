"""Metering for fleets of LLM servers."""

import os

lazy import duckdb

lazy from fleetmeter.config import load_settings
lazy from fleetmeter.ledgers import open_views

__all__ = ["connect"]


def connect(
    data: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None
) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection with the views, which sees the ledger as it is now for as long as it is open.

    `data` and `config` default as the commands' options do. Nothing done in the connection changes the ledger.

    >>> fleetmeter.connect("fleetmeter-data").sql("SELECT tenant, sum(cost) FROM calls GROUP BY tenant").show()
    """
    return open_views(load_settings(data=os.fspath(data or ""), config=os.fspath(config or "")))
