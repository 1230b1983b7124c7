"""An export's rows as the fields of calls."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files as package_files

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import tag_name
from fleetmeter_core.reconciliation import NO_MODEL
from fleetmeter_core.text import spelling
from fleetmeter_core.times import time_zone
from fleetmeter_producers.imports.columns import CellKind
from fleetmeter_producers.imports.exports import Export
from fleetmeter_producers.imports.fields import LINE, Field, FieldReader, Layout, Values, check_names, tag_fields
from fleetmeter_producers.imports.source import LINE_BYTES_MAX, Fault, Source, Table

# What --map and --set may still say. The export itself says what was used, and when.
_LABELS = ("tenant", "node", "provider", "model", "job", "user", "key_id", "tags", "upstream", "credential", "locality")
_SQL_TYPES: dict[CellKind, str] = {
    "text": "VARCHAR",
    "keyword": "VARCHAR",
    "flag": "BOOLEAN",
    "whole": "BIGINT",
    "fraction": "DOUBLE",
    "money": "DECIMAL(24, 12)",
    "time": "TIMESTAMPTZ",
}
# Keeps an export's own `model` apart from the field of that name.
_OWN = "column "
_NO_MODEL = "model is empty. Download the file grouped by model, or give --set model=NAME"


class ExportReader:
    """Has `FieldReader`'s interface."""

    times_lack_zone = False
    unread_columns: tuple[str, ...] = ()

    def __init__(self, source: Source, table: Table, export: Export, fields: Mapping[str, Field], layout: Layout):
        self._source = source
        mapped, constants = _labels(layout.mapped), _labels(layout.constants)
        self.overruled = [name for name in (*layout.mapped, *layout.constants) if name not in mapped | constants]
        columns, found = _own_fields(export, table)
        conventions = replace(layout.conventions, zone=time_zone("UTC"), currency="USD")
        own_layout = Layout(conventions, {_OWN + name: column for name, column in found.items()} | mapped, constants)
        labels = {name: field for name, field in fields.items() if name in mapped or name in constants}
        check_names(layout, fields)
        self._reader = FieldReader(source, columns | labels | tag_fields(mapped | constants), own_layout, table)
        self._given = [name for name in self._reader.names if not name.startswith(_OWN)]
        self._left_out = [name for name, column in mapped.items() if not column and name not in ("provider", "model")]
        self._database = duckdb.connect().execute(f"SET TimeZone = 'UTC'; {export_sql('macros')}")
        cells = ", ".join(_cell_sql(name, kind, found) for name, kind in export.columns.items())
        query = export_sql(export.name).replace("{no_model}", f"'{NO_MODEL}'")
        self._query = f"WITH cells AS (SELECT line, {cells} FROM batch) {query}"
        self._faults_query = _faults_sql(export, found)
        self.names = [name for name in self._calls(self._reader.no_rows()).column_names if name != LINE]

    @property
    def dropped_cells(self) -> dict[str, tuple[int, int, str]]:
        return self._reader.dropped_cells

    def batches(self) -> Iterator[Values]:
        for rows, faults, share_read in self._reader.batches():
            reasons = self._ask(self._faults_query, rows).drop_null()
            calls = self._calls(rows.filter(pc.invert(pc.is_in(rows[LINE], reasons[LINE]))))
            faults = [Fault(fault.line, fault.reason.removeprefix(_OWN)) for fault in faults]
            faults += [Fault(**row) for row in reasons.to_pylist()]
            faults += [Fault(line, _NO_MODEL) for line in calls.filter(calls["model"].is_null())[LINE].to_pylist()]
            yield Values(calls.filter(calls["model"].is_valid()), faults, share_read)

    def _calls(self, rows: pa.Table) -> pa.Table:
        calls = self._ask(self._query, rows)
        columns = {name: calls[name] for name in calls.column_names if name not in self._left_out}
        places = pc.index_in(calls[LINE], rows[LINE])
        columns |= {name: rows[name].take(places) for name in self._given}
        for name, default in (("tenant", pa.scalar("default")), ("node", columns["provider"])):
            columns[name] = pc.coalesce(columns.get(name, pa.nulls(len(calls), pa.string())), default)
        return pa.table(columns)

    def _ask(self, query: str, rows: pa.Table) -> pa.Table:
        try:
            return self._database.register("batch", rows.drop_columns(self._given)).sql(query).to_arrow_table()
        except (duckdb.ConversionException, duckdb.OutOfRangeException) as error:
            cause = str(error).partition("\n")[0]
            raise self._source.refusal(f"a number is out of range: {cause}") from None


def _faults_sql(export: Export, found: Mapping[str, str]) -> str:
    """Each row's fault, if it has one. A row that has nothing but its times is a quiet day's, and none."""
    cells = [f'"{_OWN}{name}"' for name in found if export.columns.get(name) != "time"]
    tests = [f"WHEN {' AND '.join(f'{cell} IS NULL' for cell in cells)} THEN NULL"]
    tests += [f"""WHEN "{_OWN}{name}" IS NULL THEN '{name} is empty'""" for name in export.marks]
    nested = (name for name in found if name not in export.columns)
    tests += [f"""WHEN NOT json_valid("{_OWN}{name}") THEN '{name} is not JSON'""" for name in nested]
    return f"SELECT line, CASE {' '.join(tests)} END AS reason FROM batch"


def _labels(given: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in given.items() if name in _LABELS or tag_name(name)}


def _own_fields(export: Export, table: Table) -> tuple[dict[str, Field], dict[str, str]]:
    """The export's columns that the file has, and their names in its header."""
    header = {spelling(name): name for name in table.header}
    fields = {name: Field(kind, required=kind == "time") for name, kind in export.columns.items()}
    # In CSV, what JSON Lines has as nested fields is one cell of JSON.
    fields |= {_parent(name): Field("text", length_max=LINE_BYTES_MAX) for name in export.columns if "." in name}
    found = {name: header[spelling(name)] for name in fields if spelling(name) in header}
    return {_OWN + name: fields[name] for name in found}, found


def _parent(name: str) -> str:
    return name.partition(".")[0]


def _cell_sql(name: str, kind: CellKind, found: Mapping[str, str]) -> str:
    parent, _, path = name.partition(".")
    if name in found:
        cell = f'"{_OWN}{name}"'
    elif parent in found:
        cell = f"""("{_OWN}{parent}" ->> '$.{path}')"""
    else:
        cell = "NULL"
    return f'CAST({cell} AS {_SQL_TYPES[kind]}) AS "{name}"'


def export_sql(name: str) -> str:
    return (package_files(__package__) / f"{name}.sql").read_text("utf-8")
