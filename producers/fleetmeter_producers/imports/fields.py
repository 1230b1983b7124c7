"""A file's columns as named, typed fields. Both importers read through this."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import TAG_PREFIX
from fleetmeter_core.errors import BadFile
from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.tags import TAG_VALUE_LENGTH_MAX, is_tag_name
from fleetmeter_core.text import spelling
from fleetmeter_producers.imports.cells import Ambiguous, Conventions, day_first_shown, decimal_mark_shown
from fleetmeter_producers.imports.columns import ARROW_TYPES, CellKind, blanks_to_nulls, convert
from fleetmeter_producers.imports.source import CellRows, Fault, Lines, Source, Table
from fleetmeter_producers.imports.tables import open_table

LINE = "line"

_QUOTED_LENGTH_MAX = 60
_COLUMNS_LISTED_MAX = 30
_TAG_COLUMN = re.compile(r"tags?\.(.+)", re.IGNORECASE)
_NUMERIC: tuple[CellKind, ...] = ("whole", "size", "fraction", "money")


class Field(NamedTuple):
    kind: CellKind
    required: bool = False
    # Other names that its column goes by.
    aliases: tuple[str, ...] = ()
    # A cell that cannot be read is left empty and counted, and its row goes on.
    expendable: bool = False
    length_max: int = NAME_LENGTH_MAX
    # Its name is too common for a column of that name to be taken unasked.
    only_mapped: bool = False


@dataclass(frozen=True)
class Layout:
    """What the user says about a file: --map, --set, and how it writes numbers and times."""

    conventions: Conventions
    mapped: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, str] = field(default_factory=dict)


class Values(NamedTuple):
    # A column for each field that was found or set, and `LINE`.
    rows: pa.Table
    faults: list[Fault]
    share_read: float


class _Forms(NamedTuple):
    """A column's name, ever more loosely."""

    exact: str
    spelling: str
    last_part: str


class FieldReader:
    def __init__(self, source: Source, fields: Mapping[str, Field], layout: Layout, table: Table | None = None) -> None:
        """Where `tags` is a field, each tag is one too, such as `tag.project`."""
        check_names(layout, fields)
        takes_tags = "tags" in fields
        fields = {**fields, **(tag_fields([*layout.mapped, *layout.constants]) if takes_tags else {})}
        self._source, self._fields, self._layout = source, fields, layout
        # For each expendable field, how many cells were left empty, and the first one's line and fault.
        self.dropped_cells: dict[str, tuple[int, int, str]] = {}
        # Known once the first rows have been read.
        self.times_lack_zone = False
        self._constants = {name: self._constant(name, text) for name, text in layout.constants.items()}
        self._table = table or open_table(source, expected_names(fields, layout))
        self._header_forms = list(map(_forms, self._table.header))
        fields |= tag_fields(forms.exact for forms in self._header_forms) if takes_tags else {}
        places = {name: self._place(name) for name in fields if name not in layout.constants}
        self._places = {name: place for name, place in places.items() if place is not None}
        self.names = [*self._places, *self._constants]
        self.require([name for name, field in fields.items() if field.required and name not in self.names])
        if not self._places:
            raise source.refusal(f"no column is read. {self._columns_found()}")

    @property
    def unread_columns(self) -> list[str]:
        used = self._places.values()
        names = (forms.exact for place, forms in enumerate(self._header_forms) if place not in used)
        return [name[:_QUOTED_LENGTH_MAX] for name in names if name]

    def column_of(self, name: str) -> str | None:
        return self._header_forms[self._places[name]].exact if name in self._places else None

    def no_rows(self) -> pa.Table:
        """The columns that each batch has."""
        types = {name: ARROW_TYPES[self._fields[name].kind] for name in self.names}
        return pa.schema({LINE: pa.int64(), **types}).empty_table()

    def rows(self, count_max: int) -> Iterator[dict[str, Any]]:
        """For a file of which a part would be of no use: every row, or an error for the first that is wrong."""
        count = 0
        for rows, faults, _ in self.batches():
            if faults:
                first = min(faults, key=lambda fault: fault.line)
                raise self._source.refusal(f"line {first.line}: {first.reason}. Nothing was stored.")
            if (count := count + len(rows)) > count_max:
                raise self._source.refusal(f"it has over {count_max:,} rows. Import it in parts.")
            yield from rows.to_pylist()

    def require(self, missing: Sequence[str]) -> None:
        if missing:
            remedy = f"Add --map {missing[0]}=COLUMN or --set {missing[0]}=VALUE."
            raise self._source.refusal(f"no column for {', '.join(missing)}. {remedy} {self._columns_found()}")

    def batches(self) -> Iterator[Values]:
        conventions = None
        for all_rows in self._table.read(list(self._places.values())):
            trimmed = all_rows._replace(columns=list(map(blanks_to_nulls, all_rows.columns)))
            rows = _without_long_cells(trimmed, {name: self._fields[name] for name in self._places})
            cells = dict(zip(self._places, rows.columns, strict=True))
            if conventions is None and len(rows.lines):
                conventions = self._conventions_shown(cells)
                times = self._distinct({name: column[:100] for name, column in cells.items()}, "time")
                self.times_lack_zone = any(map(conventions.lacks_zone, times))
            yield self._values(rows, cells, conventions or self._layout.conventions)

    def _constant(self, name: str, text: str) -> pa.Scalar:
        conventions = replace(self._layout.conventions, decimal_mark=".", time_format=None)
        values, errors = convert(blanks_to_nulls(pa.array([text])), self._fields[name].kind, conventions)
        if errors or (self._fields[name].required and not values[0].is_valid):
            raise BadFile(f"--set {name}: {_quoted(text)} {errors.get(0, 'is empty')}.")
        return values[0]

    def _place(self, name: str) -> int | None:
        """A column by its very name, else by its spelling, else by its last part, as in `usage.input_tokens`."""
        mapped = self._layout.mapped
        if mapped.get(name, "" if self._fields[name].only_mapped else None) == "":
            return None
        taken = {spelling(column) for column in mapped.values()} if name not in mapped else set()
        free = {place: forms for place, forms in enumerate(self._header_forms) if forms.spelling not in taken}
        for wanted in map(_forms, [mapped[name]] if name in mapped else [name, *self._fields[name].aliases]):
            for form in range(3 if name.endswith("_tokens") else 2):
                found = [place for place, forms in free.items() if forms[form] == wanted[form]]
                if len(found) > 1:
                    rivals = " and ".join(_quoted(self._table.header[place]) for place in found[:2])
                    raise self._source.refusal(f"columns {rivals} could each be {name}. Rename one, or use --map.")
                if found:
                    return found[0]
        if name in mapped:
            raise self._source.refusal(f"--map {name}: no column {_quoted(mapped[name])}. {self._columns_found()}")
        return None

    def _columns_found(self) -> str:
        names = [_quoted(name.strip()) for name in self._table.header if name.strip()]
        return f"Its columns are {', '.join(names[:_COLUMNS_LISTED_MAX])}{'...' * (len(names) > _COLUMNS_LISTED_MAX)}."

    def _distinct(self, cells: dict[str, pa.Array], *kinds: CellKind) -> Iterator[str]:
        for name, column in cells.items():
            if self._fields[name].kind in kinds:
                yield from column.drop_null().unique().to_pylist()

    def _conventions_shown(self, cells: dict[str, pa.Array]) -> Conventions:
        """What the first rows show. A later row that writes otherwise is a fault."""
        given, numbers = self._layout.conventions, self._distinct(cells, *_NUMERIC)
        return replace(
            given,
            decimal_mark=self._table.decimal_mark or given.decimal_mark or decimal_mark_shown(numbers),
            likely_decimal_mark=self._table.likely_decimal_mark,
            day_first=day_first_shown(self._distinct(cells, "time")),
        )

    def _values(self, rows: CellRows, cells: dict[str, pa.Array], conventions: Conventions) -> Values:
        filled = np.logical_or.reduce([np.asarray(column.is_valid()) for column in cells.values()])
        columns, reasons = {LINE: pa.array(rows.lines)}, dict[int, str]()
        for name, column in cells.items():
            columns[name], errors = convert(column, self._fields[name].kind, conventions)
            if self._fields[name].expendable:
                columns[name] = self._without_faults(name, column, columns[name], errors, rows.lines)
                continue
            for row, error in errors.items():
                reasons.setdefault(row, reason := f"{name}: {_quoted(column[row].as_py())} {error}")
                if isinstance(error, Ambiguous):
                    raise self._source.refusal(f"line {rows.lines[row]}: {reason}")
            if self._fields[name].required and columns[name].null_count:
                for row in np.flatnonzero(filled & np.asarray(columns[name].is_null())).tolist():
                    reasons.setdefault(row, f"{name} is empty")
        for name, value in self._constants.items():
            columns[name] = pa.repeat(value.cast(ARROW_TYPES[self._fields[name].kind]), len(rows.lines))
        faulty = pa.table(cells).take(pa.array(reasons, pa.int64())).to_pylist()
        faults = [Fault(int(rows.lines[row]), reasons[row], raw) for row, raw in zip(reasons, faulty, strict=True)]
        filled[list(reasons)] = False
        table = pa.table(columns)
        return Values(table if filled.all() else table.filter(filled), [*rows.faults, *faults], rows.share_read)

    def _without_faults(
        self, name: str, cells: pa.Array, values: pa.Array, errors: dict[int, Exception], lines: Lines
    ) -> pa.Array:
        length_max = self._fields[name].length_max
        too_long = np.asarray(pc.utf8_length(cells).fill_null(0)) > length_max
        faults = {row: str(error) for row, error in errors.items()}
        faults |= dict.fromkeys(np.flatnonzero(too_long).tolist(), f"is longer than {length_max} characters")
        if not faults:
            return values
        row = min(faults)
        first = 0, int(lines[row]), f"{_quoted(cells[row].as_py())} {faults[row]}"
        count, line, fault = self.dropped_cells.get(name, first)
        self.dropped_cells[name] = count + len(faults), line, fault
        return pc.if_else(too_long, None, values)


def check_names(layout: Layout, fields: Mapping[str, Field]) -> None:
    takes_tags = "tags" in fields
    for name in (*layout.mapped, *layout.constants):
        if name not in fields and not (takes_tags and name in tag_fields([name])):
            listed = ", ".join(fields)
            raise BadFile(f"There is no field {name!r}. The fields are {listed}{' and tag.NAME' * takes_tags}.")
    if both := layout.mapped.keys() & layout.constants.keys():
        raise BadFile(f"Give --map or --set for {both.pop()}, not both.")


def expected_names(fields: Mapping[str, Field], layout: Layout) -> frozenset[str]:
    """The spellings that make a row the header."""
    aliases = (alias for field in fields.values() for alias in field.aliases)
    return frozenset(map(spelling, (*fields, *aliases, *layout.mapped.values())))


def tag_fields(names: Iterable[str]) -> dict[str, Field]:
    """The fields that these names stand for, where they are such as `tag.project` or `tags.project`."""
    tags = (found[1] for name in names if (found := _TAG_COLUMN.fullmatch(name)) and is_tag_name(found[1]))
    return {TAG_PREFIX + tag: Field("text", False, (f"tags.{tag}",), True, TAG_VALUE_LENGTH_MAX) for tag in tags}


def _forms(name: str) -> _Forms:
    return _Forms(name.strip(), spelling(name), spelling(name.rpartition(".")[2]))


def _without_long_cells(rows: CellRows, fields: Mapping[str, Field]) -> CellRows:
    """A row with too long a cell goes no further, so that rows have a bounded size."""
    reasons: dict[int, str] = {}
    for (name, described), column in zip(fields.items(), rows.columns, strict=True):
        if not described.expendable:
            for row in np.flatnonzero(np.asarray(pc.utf8_length(column).fill_null(0)) > described.length_max).tolist():
                reasons.setdefault(row, f"{name} is longer than {described.length_max} characters")
    if not reasons:
        return rows
    kept = np.delete(np.arange(len(rows.lines)), list(reasons))
    faults = [*rows.faults, *(Fault(int(rows.lines[row]), reason) for row, reason in reasons.items())]
    return CellRows(rows.lines[kept], [cells.take(kept) for cells in rows.columns], faults, rows.share_read)


def _quoted(text: str) -> str:
    return repr(text[:_QUOTED_LENGTH_MAX]) + "..." * (len(text) > _QUOTED_LENGTH_MAX)
