"""Stage 1: records to columns. A line that cannot be used is set aside, and its neighbours go on."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from io import BytesIO
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from fleetmeter_core.dimensions import LABELS
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Event, type_name
from fleetmeter_core.events.kind import EventKind
from fleetmeter_core.events.registry import CONTROL_TYPES, EVENT_KINDS, MEASURED_TYPES, decode_event
from fleetmeter_core.events.traffic import CALL
from fleetmeter_streams.gather import Columns, SeparatorInName
from fleetmeter_streams.rejects import LINE, Unusable, faulty_field, known_fields, why_undecodable
from fleetmeter_warehouse.schema import sent_columns

# Past this many in one record, unreadable lines are only counted: a record of rubbish must not fill the memory.
REJECTS_PER_RECORD_MAX = 10_000
# Events become columns while they are still in the processor's cache, which is twice as fast as all at the end.
_BYTES_PER_PASS = 2**18
_EVENT_BYTES_MIN = len(b'{"type":"timing","id":"1"}')
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_SCHEMAS = {kind: pa.schema([*sent_columns(kind), (LINE, pa.int64())]) for kind in EVENT_KINDS}
_NO_EVENTS = {kind: schema.empty_table() for kind, schema in _SCHEMAS.items()}
_KIND_OF_EVENT = {kind.event: kind for kind in EVENT_KINDS}
_KIND_OF_DETAIL = {kind.detail: kind for kind in EVENT_KINDS if kind.detail}
# Stands in where an event came without its detail, and gives nulls.
_NO_DETAIL = {kind: detail(id="") for detail, kind in _KIND_OF_DETAIL.items()}
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

type _Decode = Callable[[bytes], Any]


@dataclass
class Batch:
    # Each kind's events, with the column LINE.
    events: dict[EventKind, pa.Table]
    controls: list[tuple[int, ControlEvent]]
    unusable: list[Unusable]
    # The batch's line at which each record starts.
    record_starts: list[int]

    def place(self, line: int) -> tuple[int, int]:
        """A line's record, counted from 0, and its number in that record, counted from 1."""
        record = bisect_right(self.record_starts, line) - 1
        return record, line - self.record_starts[record] + 1


def decode(records: Sequence[bytes]) -> Batch:
    try:
        return _Decoder().read(records, any_names=False)
    except SeparatorInName:
        return _Decoder().read(records, any_names=True)


class _Found(NamedTuple):
    """Events of one kind, each with its line and, if the kind has them, its detail."""

    lines: list[int]
    events: list[Any]
    details: list[Any]


@dataclass
class _Decoder:
    controls: list[tuple[int, ControlEvent]] = field(default_factory=list)
    unusable: list[Unusable] = field(default_factory=list)
    record_starts: list[int] = field(default_factory=list)
    kind_of_event: dict[type, EventKind] = field(default_factory=_KIND_OF_EVENT.copy)

    def read(self, records: Sequence[bytes], *, any_names: bool) -> Batch:
        columns: dict[EventKind, Columns] = {}
        decode_line: _Decode = decode_event
        start = 0
        for some in _passes(records):
            if CALL in columns:
                narrow_call, decode_line = _narrowed(columns[CALL].names)
                self.kind_of_event[narrow_call] = CALL
            events, record_starts = self._decode_all(some, start, decode_line)
            self.record_starts += record_starts
            by_kind = self._if_uniform(events, start, record_starts) or self._sort_by_kind(
                events, start, {*record_starts}
            )
            for kind, found in by_kind.items():
                if found.lines:
                    if kind not in columns:
                        columns[kind] = Columns(_SCHEMAS[kind], any_names=any_names)
                    columns[kind].add({LINE: tuple(found.lines)}, found.events, found.details)
            start += len(events)
        tables = _NO_EVENTS | {kind: gathered.table() for kind, gathered in columns.items()}
        return Batch(tables, self.controls, self.unusable, self.record_starts)

    def _decode_all(self, records: Sequence[bytes], start: int, decode_line: _Decode) -> tuple[list[Any], list[int]]:
        """An event or None for each line, and the lines at which the records start."""
        events: list[Event | None] = []
        record_starts: list[int] = []
        for record in records:
            record_starts.append(line := start + len(events))
            try:
                events += map(decode_line, BytesIO(record))
            except _UNDECODABLE:
                if decode_line is not decode_event:
                    return self._decode_all(records, start, decode_event)
                events[line - start :] = self._decode_each(record, line)
        return events, record_starts

    def _decode_each(self, record: bytes, start: int) -> list[Event | None]:
        events: list[Event | None] = []
        failures = 0
        for text in BytesIO(record.removeprefix(b"\xef\xbb\xbf")):
            if failures >= REJECTS_PER_RECORD_MAX and len(text) < _EVENT_BYTES_MIN:
                # An exception for each of millions of scraps would hold the worker up.
                failures += not text.isspace()
                events.append(None)
                continue
            try:
                events.append(None if text.isspace() else decode_event(text))
            except _UNDECODABLE as error:
                call, failures = _without_bad_labels(text, error), failures + 1
                if failures <= REJECTS_PER_RECORD_MAX:
                    reason = why_undecodable(error) + ". The call was stored without that label" * bool(call)
                    self.unusable.append(Unusable(start + len(events), reason, known_fields(text), bool(call)))
                events.append(call)
        if failures > REJECTS_PER_RECORD_MAX:
            reason = f"{failures - REJECTS_PER_RECORD_MAX} more lines up to this one could not be read"
            self.unusable.append(Unusable(start + len(events) - 1, reason, None))
        return events

    def _if_uniform(self, events: list[Any], start: int, record_starts: list[int]) -> dict[EventKind, _Found] | None:
        """The events, if all are of one kind, and each or none is followed by its detail. Nearly all passes are."""
        if not events or not (kind := self.kind_of_event.get(type(events[0]))):
            return None
        firsts, seconds, lines = events[::2], events[1::2], range(start, start + len(events))
        if len({*map(type, firsts)}) > 1:
            return None
        if (second_types := {*map(type, seconds)}) == {type(events[0])}:
            return {kind: _Found(list(lines), events, [_NO_DETAIL[kind]] * len(events) if kind.detail else [])}
        if (
            second_types == {kind.detail}
            and [event.id for event in firsts] == [detail.id for detail in seconds]
            and {line % 2 for line in record_starts} == {start % 2}
        ):
            return {kind: _Found(list(lines[::2]), firsts, seconds)}
        return None

    def _sort_by_kind(self, events: list[Any], start: int, record_starts: set[int]) -> dict[EventKind, _Found]:
        by_kind = {kind: _Found([], [], []) for kind in EVENT_KINDS}
        strays: dict[EventKind, list[tuple[int, Any]]] = {}
        previous: Any = None
        for line, event in enumerate(events, start):
            if kind := self.kind_of_event.get(type(event)):
                found = by_kind[kind]
                found.lines.append(line)
                found.events.append(event)
                if kind.detail:
                    found.details.append(_NO_DETAIL[kind])
            elif kind := _KIND_OF_DETAIL.get(type(event)):
                is_next = self.kind_of_event.get(type(previous)) is kind and line not in record_starts
                if is_next and previous.id == event.id:
                    by_kind[kind].details[-1] = event
                else:
                    strays.setdefault(kind, []).append((line, event))
            elif event is not None:
                self.controls.append((line, event))
            previous = event
        for kind, details in strays.items():
            self._join_strays(kind, details, by_kind[kind])
        return by_kind

    def _join_strays(self, kind: EventKind, strays: list[tuple[int, Any]], found: _Found) -> None:
        """Give each detail that is not right after its event to the record's first event of that id that lacks one."""
        record_of, details, absent = partial(bisect_right, self.record_starts), found.details, _NO_DETAIL[kind]
        rows_by_id: dict[tuple[int, str], list[int]] = {}
        for row in reversed(range(len(found.events))):
            rows_by_id.setdefault((record_of(found.lines[row]), found.events[row].id), []).append(row)
        for line, detail in strays:
            rows = rows_by_id.get((record_of(line), detail.id), [])
            while len(rows) > 1 and details[rows[-1]] is not absent:
                rows.pop()
            if rows and details[rows[-1]] is absent:
                details[rows[-1]] = detail
            elif not rows or details[rows[-1]] != detail:
                name = type_name(type(detail))
                cause = (
                    f"its {kind.name} already has another {name}"
                    if rows
                    else f"no usable {kind.name} in its record has its id"
                )
                self.unusable.append(Unusable(line, f"a stray {name}: {cause}", known_fields(detail)))


def _passes(records: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    """A few records at a time."""
    ends, start = [0, *accumulate(map(len, records))], 0
    while start < len(records):
        stop = bisect_left(ends, ends[start] + _BYTES_PER_PASS, start)
        yield records[start:stop]
        start = stop


@lru_cache(maxsize=64)
def _narrowed(names: frozenset[str]) -> tuple[type, _Decode]:
    """A call that has only these of its optional fields, and a decoder of all events that refuses any other call.

    A fleet sends about half of the fields, and filling in, copying and freeing the others is a sixth of decoding.
    """
    fields = [it for it in msgspec.structs.fields(CALL.event) if it.name in names or it.default is not None]
    described = [(it.name, it.type, it.default) for it in fields]
    narrow_call = msgspec.defstruct(
        "Call", described, bases=(Event,), tag=CALL.name, kw_only=True, gc=False, forbid_unknown_fields=True
    )
    others = (event for event in (*MEASURED_TYPES.values(), *CONTROL_TYPES.values()) if event is not CALL.event)
    return narrow_call, msgspec.json.Decoder[Any](reduce(or_, others, narrow_call)).decode


def _without_bad_labels(text: bytes, error: Exception) -> Event | None:
    """The call on this line, if nothing is wrong with it but labels. Its cost must not be lost for those."""
    for _ in LABELS:
        if (label := faulty_field(error)) not in LABELS:
            break
        try:
            fields = {name: value for name, value in _decode_fields(text).items() if name != label}
            event = decode_event(text := msgspec.json.encode(fields))
        except _UNDECODABLE as next_error:
            error = next_error
        else:
            return event if type(event) is CALL.event else None
    return None
