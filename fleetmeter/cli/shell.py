"""SQL over the views, once or at a prompt."""

import contextlib
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from zoneinfo import ZoneInfo

import click
import duckdb
import pyarrow as pa

from fleetmeter.cli.output import FORMATS, harmless, harmless_lines, print_rows
from fleetmeter.ledgers import open_views
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_warehouse.reports.formats import ROWS_PER_BATCH
from fleetmeter_warehouse.sql import literal

TABLE_ROWS_MAX = 10_000

_SIGNAL_INTERVAL_S = 0.1
_HELP = """\
End a statement with a semicolon. Ctrl-C stops one.
.views             list the views
.columns VIEW      list a view's columns
.format FORMAT     print as table, csv or json
.refresh           start again on the newest data
.quit              or Ctrl-D"""
_VIEWS = "SELECT view_name AS view, comment FROM duckdb_views() WHERE NOT internal ORDER BY ALL"
_COLUMNS = """
SELECT column_name AS "column", data_type AS type, comment FROM duckdb_columns()
WHERE table_name = {name} ORDER BY column_index"""


class Shell:
    def __init__(self, settings: Settings, output_format: str, zone: ZoneInfo) -> None:
        self._settings = settings
        self._format = output_format
        self._zone = zone
        self._connection = self._connect()

    def run(self, script: str) -> None:
        """Print the rows of each statement that has any."""
        # Python does not see a Ctrl-C while Arrow waits for DuckDB, so that wait is another thread's.
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self._run, script)
            try:
                while wait([running], _SIGNAL_INTERVAL_S).not_done:
                    pass
            finally:
                while not running.done():
                    self._connection.interrupt()
                    wait([running], _SIGNAL_INTERVAL_S)
        running.result()

    def _run(self, script: str) -> None:
        try:
            for statement in self._connection.extract_statements(script):
                rows = self._connection.sql(statement)
                if statement.type == duckdb.StatementType.EXPLAIN:
                    click.echo(harmless_lines("\n".join(plan for _, plan in rows.fetchall())))
                elif rows is not None and statement.type != duckdb.StatementType.CREATE:
                    self._print(rows.to_arrow_reader(ROWS_PER_BATCH))
        except BrokenPipeError:
            raise
        # An error in the middle of a result comes through Arrow, and Python cannot hold every time that DuckDB can.
        except (duckdb.Error, pa.ArrowException, OSError, OverflowError) as error:
            raise FleetmeterError(harmless(" ".join(str(error).partition("\n\nLINE ")[0].split()))) from error

    def interact(self) -> None:
        # Importing it gives `input` line editing and a history.
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        click.echo(_HELP)
        for entry in _entries():
            try:
                if entry in (".quit", ".exit"):
                    return
                if entry.startswith("."):
                    self._obey(*entry.rstrip(";").split())
                else:
                    self.run(entry)
            except FleetmeterError as error:
                click.echo(error, err=True)
            except KeyboardInterrupt:
                click.echo("Stopped.", err=True)

    def _obey(self, *words: str) -> None:
        match words:
            case [".views" | ".tables"]:
                self.run(_VIEWS)
            case [".columns" | ".schema", name]:
                self.run(_COLUMNS.format(name=literal(name)))
            case [".format", name] if name in FORMATS:
                self._format = name
            case [".refresh"]:
                self._connection = self._connect()
            case _:
                click.echo(_HELP)

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = open_views(self._settings)
        connection.execute(f"SET enable_progress_bar = false; SET TimeZone = {literal(self._zone.key)}")
        return connection

    def _print(self, stream: pa.RecordBatchReader) -> None:
        if self._format != "table":
            print_rows(stream, self._format, self._zone)
            return
        batches: list[pa.RecordBatch] = []
        for batch in stream:
            batches.append(batch)
            if sum(map(len, batches)) > TABLE_ROWS_MAX:
                break
        rows = pa.Table.from_batches(batches, stream.schema)
        print_rows(rows.slice(0, TABLE_ROWS_MAX), self._format, self._zone)
        if len(rows) > TABLE_ROWS_MAX:
            click.echo(f"These are the first {TABLE_ROWS_MAX:,} rows. The csv and json formats print all.", err=True)


def _entries() -> Iterator[str]:
    """Dot commands and whole statements, as they are typed."""
    typed = ""
    while True:
        try:
            typed += input("       ...> " if typed else "fleetmeter> ") + "\n"
        except KeyboardInterrupt:
            click.echo()
            typed = ""
        except EOFError:
            click.echo()
            return
        # SQLite quotes and comments as DuckDB does, so it can tell whether a semicolon ends the statement.
        if not typed.strip() or typed.lstrip().startswith(".") or sqlite3.complete_statement(typed):
            if typed.strip():
                yield typed.strip()
            typed = ""
