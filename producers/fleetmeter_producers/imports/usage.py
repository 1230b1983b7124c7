"""A usage log as call events.

The whole file is read before anything is stored, so one that turns out to be unreadable or ambiguous changes nothing.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from importlib.resources import files as package_files
from itertools import pairwise
from typing import NamedTuple

import duckdb
import msgspec.inspect
import numpy as np
import pyarrow as pa

from fleetmeter_core.dimensions import LABELS, tag_name
from fleetmeter_core.events.fields import NAME_LENGTH_MAX, Event
from fleetmeter_core.events.traffic import Call, Timing
from fleetmeter_core.records import Record
from fleetmeter_producers.imports import cache_counts
from fleetmeter_producers.imports.cache_counts import CacheColumns, CacheCounts
from fleetmeter_producers.imports.columns import CellKind
from fleetmeter_producers.imports.exports import EXPORTS, MARKS, recognise
from fleetmeter_producers.imports.exports.reader import ExportReader
from fleetmeter_producers.imports.fields import LINE, Field, FieldReader, Layout, expected_names
from fleetmeter_producers.imports.prefetch import read_ahead
from fleetmeter_producers.imports.shipment import RECORD_BYTES, Shipment
from fleetmeter_producers.imports.source import FAULTS_MAX, Fault, Lines, Source
from fleetmeter_producers.imports.tables import open_table

_MEMORY_LIMIT = "500MB"
_ROWS_PER_FETCH = 16_384
_CELL_KINDS: dict[type, CellKind] = {
    msgspec.inspect.BoolType: "flag",
    msgspec.inspect.DateTimeType: "time",
    msgspec.inspect.DecimalType: "money",
    msgspec.inspect.DictType: "counts",
    msgspec.inspect.FloatType: "fraction",
    msgspec.inspect.IntType: "whole",
    msgspec.inspect.LiteralType: "keyword",
    msgspec.inspect.StrType: "text",
}
_ALIASES = {
    "ended_at": ("end_time", "timestamp"),
    "sent_at": ("start_time",),
    "input_tokens": ("prompt_tokens",),
    "output_tokens": ("completion_tokens",),
    **cache_counts.ALIASES,
}
# Either stands in for a missing sent_at or ended_at. Each has its length in microseconds.
_DURATIONS = {"seconds": 1_000_000, "duration_ms": 1_000}
_DEFAULTS = {"outcome": "'ok'", "tokens_estimated": "false"}
_TAGS_LENGTH_MAX = 8192
# What a row's id is a hash of. Ids are stored for ever, so a field that is added to calls must never be added here:
# a file that was imported before would get other ids, and its calls would be doubled.
_HASHED_FIELDS = (
    *("attempt", "cache_write_tokens", "cached_tokens", "credential", "ended_at", "fingerprint", "hardware"),
    *("input_tokens", "job", "locality", "model", "node", "operation", "outcome", "output_tokens", "provider"),
    *("quantization", "reasoning_tokens", "retry_of", "sent_at", "slots", "status", "streamed", "tenant"),
    "tokens_estimated",
)
# An export's rows may differ in nothing else.
_HASHED_IN_EXPORTS = ("prompt_tokens_min", "reported_cost", "service_tier", "summed_calls", "summed_since")


def _fields_of(event: type[Event]) -> dict[str, Field]:
    struct = msgspec.inspect.type_info(event)
    assert isinstance(struct, msgspec.inspect.StructType)
    fields = {}
    for field in struct.fields:
        assert isinstance(field.type, msgspec.inspect.Metadata)
        value = field.type.type
        value = value.types[0] if isinstance(value, msgspec.inspect.UnionType) else value
        kind = "tags" if field.name == "tags" else _CELL_KINDS[type(value)]
        # A label that plays a part in the row's id cannot be left out, or mending it would make another call.
        expendable = field.name in LABELS and field.name not in _HASHED_FIELDS
        length_max = _TAGS_LENGTH_MAX if kind == "tags" else NAME_LENGTH_MAX
        required = field.required and kind != "time"
        aliases, only_mapped = _ALIASES.get(field.name, ()), field.name in ("region", "quantities")
        fields[field.name] = Field(kind, required, aliases, expendable, length_max, only_mapped)
    return {name: field for name, field in fields.items() if name not in ("id", "import_id")}


_CALL_FIELDS, _TIMING_FIELDS = _fields_of(Call), _fields_of(Timing)
FIELDS = {"id": Field("text"), **_CALL_FIELDS, **_TIMING_FIELDS, **dict.fromkeys(_DURATIONS, Field("fraction"))}


class Staged(NamedTuple):
    """A file that has been read. If it has any calls, they are the view `calls`, with times in microseconds."""

    database: duckdb.DuckDBPyConnection
    row_count: int
    faults: list[Fault]

    def rows(self, query: str) -> pa.Table:
        """Fields that the file lacks are null in `query`."""
        present = self.database.table("calls").columns
        lacking = "".join(f', NULL AS "{name}"' for name in _CALL_FIELDS if name not in present)
        return self.database.sql(f"WITH calls AS (SELECT *{lacking} FROM main.calls) {query}").to_arrow_table()


class UsageLog:
    def __init__(
        self, source: Source, layout: Layout, cache: CacheCounts | None = None, *, only_exports: bool = False
    ) -> None:
        self._source = source
        table = open_table(source, expected_names(FIELDS, layout) | MARKS)
        self.export = recognise(table.header)
        self._reader: FieldReader | ExportReader
        self._cache: CacheColumns | None = None
        # The fields of --map and --set that an export has no use for.
        self.overruled: list[str] = []
        if self.export:
            self._reader = ExportReader(source, table, self.export, FIELDS, layout)
            self._values, self.overruled = _value_sql(self._reader.names), self._reader.overruled
            self._contents = _contents_sql(self._values.keys() & {*_HASHED_FIELDS, *_HASHED_IN_EXPORTS})
        elif only_exports:
            raise source.refusal(f"its header is none of these: {', '.join(export.title for export in EXPORTS)}.")
        else:
            self._reader = FieldReader(source, FIELDS, layout, table)
            self._values, self._cache = _value_sql(self._reader.names), CacheColumns(source, self._reader, cache)
            if "ended_at" not in self._values:
                self._reader.require(["ended_at"])
            # Earlier releases left other tools' cache columns out unless they were mapped, and ids must not change.
            unhashed = self._cache.foreign.keys() - layout.mapped.keys()
            self._contents = _contents_sql((self._values.keys() & _HASHED_FIELDS) - unhashed)
        self.unread_columns = self._reader.unread_columns
        self.has_counts = not self._values.keys().isdisjoint(("input_tokens", "output_tokens", "reported_cost"))

    @property
    def times_lack_zone(self) -> bool:
        return self._reader.times_lack_zone

    @property
    def cache_notes(self) -> list[str]:
        return list(self._cache.notes) if self._cache else []

    @property
    def dropped_cells(self) -> dict[str, tuple[int, int, str]]:
        return self._reader.dropped_cells

    @contextlib.contextmanager
    def staged(self, on_read: Callable[[float], None] = lambda share: None) -> Iterator[Staged]:
        with _scratch_database(self._source) as database:
            count, faults = self._stage(database, on_read)
            if count:
                inputs = (
                    f"{self._cache.input_sql} AS input_tokens" if self._cache and self._cache.names else "line AS line"
                )
                database.execute(_sql("calls").format(replaced=inputs))
            yield Staged(database, count, faults)

    def shipments(
        self,
        import_id: str,
        bytes_max: int,
        on_read: Callable[[float], None],
        screen: Callable[[Staged], Lines] | None = None,
    ) -> Iterator[Shipment]:
        """The calls in order of time, which keeps the ledger's files few. `screen` gives the lines to leave out."""
        with self.staged(on_read) as staged:
            database, count, faults = staged
            left_out = screen(staged) if screen else np.empty(0, np.int64)
            if not (count := count - len(left_out)):
                yield Shipment([], np.empty(0, np.int64), faults, 1)
                return
            database.register("left_out", pa.table({LINE: left_out}))
            query = _sql("events").format(events=_events_sql(self._values))
            fetched = database.sql(query, params={"import_id": import_id}).to_arrow_reader(_ROWS_PER_FETCH)
            lines_per_call = 1 if self._values.keys().isdisjoint(_TIMING_FIELDS) else 2
            records, lines, size, done = list[Record](), [], 0, 0
            for part in fetched:
                records += (Record(import_id, record) for record in _records(part["events"]))
                lines.append(np.repeat(part["line"], lines_per_call))
                size, done = size + part.nbytes, done + len(part)
                if size + part.nbytes > bytes_max or done == count:
                    yield Shipment(records, np.concatenate(lines), faults, done / count)
                    records, lines, size, faults = [], [], 0, []

    def _stage(self, database: duckdb.DuckDBPyConnection, on_read: Callable[[float], None]) -> tuple[int, list[Fault]]:
        values = ", ".join(f'{value} AS "{name}"' for name, value in self._values.items())
        staging = _sql("stage").format(values=values, contents=self._contents)
        count, faults = 0, list[Fault]()
        for rows, new_faults, share_read in read_ahead(self._reader.batches()):
            if len(rows):
                if self._cache:
                    self._cache.check(rows)
                # SQL would take `tag.Env` and `tag.env` for one column.
                aliases = {name: f"tag_{place}" for place, name in enumerate(self._reader.names) if tag_name(name)}
                database.register("batch", rows.rename_columns(aliases))
                database.execute(f"{'INSERT INTO staged' if count else 'CREATE TABLE staged AS'} {staging}")
            count += len(rows)
            faults += new_faults
            if len(faults) > FAULTS_MAX:
                break
            on_read(share_read)
        if len(faults) > FAULTS_MAX or (faults and not count):
            first = min(faults, key=lambda fault: fault.line)
            extent = f"over {FAULTS_MAX:,} rows cannot" if count else "no row can"
            raise self._source.refusal(f"{extent} be read, so nothing was stored. Line {first.line}: {first.reason}.")
        return count, faults


@contextlib.contextmanager
def _scratch_database(source: Source) -> Iterator[duckdb.DuckDBPyConnection]:
    with (
        tempfile.TemporaryDirectory(prefix="fleetmeter-") as folder,
        duckdb.connect(config={"memory_limit": _MEMORY_LIMIT, "temp_directory": folder}) as database,
    ):
        try:
            yield database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).partition("\n")[0]
            raise source.refusal(f"its rows cannot be sorted in {tempfile.gettempdir()}: {cause}") from None


def _sql(name: str) -> str:
    return (package_files(__package__) / f"{name}.sql").read_text("utf-8")


def _value_sql(names: list[str]) -> dict[str, str]:
    """SQL for each event field that the file's fields give. Times are microseconds since 1970."""
    values = {"id": "NULL::VARCHAR"} | {
        name: f'"{name}"' for name in names if name in FIELDS and name not in _DURATIONS
    }
    if tags := [(tag, place) for place, name in enumerate(names) if (tag := tag_name(name))]:
        # A tag's name holds no quote. Patching an empty object drops the tags whose cells are empty.
        pairs = ", ".join(f"'{tag}', tag_{place}" for tag, place in tags)
        own = f"json_merge_patch('{{}}', json_object({pairs}))"
        values["tags"] = f"json_merge_patch(coalesce({values.get('tags', 'NULL')}, '{{}}'), {own})"
    values |= {name: f"CAST({values[name]} AS JSON)" for name in ("tags", "quantities") if name in values}
    times = {name: f"epoch_us({name})" for name in ("sent_at", "ended_at") if name in names}
    if "summed_since" in names:
        values["summed_since"] = "epoch_us(summed_since)"
    if "reported_cost" in names:
        values["reported_cost"] = "CAST(reported_cost AS VARCHAR)"
    duration = next((name for name in _DURATIONS if name in names), None)
    if duration and len(times) == 1:
        # An absurd duration must reach the stream's checks, not overflow here.
        length = f"CAST(round(if(abs({duration}) > 1e10, 1e10, {duration}) * {_DURATIONS[duration]}) AS BIGINT)"
        [(known, time)] = times.items()
        times |= {"sent_at": f"{time} - {length}"} if known == "ended_at" else {"ended_at": f"{time} + {length}"}
    return values | times | {name: f"coalesce({name}, {value})" for name, value in _DEFAULTS.items() if name in names}


def _contents_sql(hashed: set[str]) -> str:
    """The text that a row's id is a hash of, which must never change.

    It is `name=value` for each hashed field that is neither null nor its default, in order of name. It has no
    float, whose digits would depend on the library.
    """
    names = sorted(hashed)
    return ", ".join(f"""'{name}=' || nullif("{name}", {_DEFAULTS.get(name, "NULL")})""" for name in names)


def _events_sql(values: dict[str, str]) -> str:
    def event(start: str, fields: dict[str, Field]) -> str:
        members = (
            f""""{name}" := strftime(make_timestamp("{name}"), '%Y-%m-%dT%H:%M:%S.%fZ')"""
            if field.kind == "time"
            else f'"{name}" := "{name}"'
            for name, field in fields.items()
            if name in values
        )
        return f"to_json(struct_pack({start}, id := call_id, {', '.join(members)})), chr(10)"

    events = [event("type := 'call', import_id := $import_id", _CALL_FIELDS)]
    if not values.keys().isdisjoint(_TIMING_FIELDS):
        events.append(event("type := 'timing'", _TIMING_FIELDS))
    return ", ".join(events)


def _records(events: pa.Array) -> Iterator[bytes]:
    """Runs of whole rows, cut straight from the column's memory."""
    _, offsets_buffer, text = events.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(events) + 1, events.offset * 4)
    cuts = np.unique([*offsets[offsets.searchsorted(np.arange(offsets[0], offsets[-1], RECORD_BYTES))], offsets[-1]])
    for start, end in pairwise(cuts):
        yield text[int(start) : int(end)].to_pybytes()
