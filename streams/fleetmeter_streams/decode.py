"""Records to columns. A line that cannot be used is set aside, and its neighbours go on."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from io import BytesIO
from operator import or_
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.registry import control_types
from fleetmeter_core.events.traffic import Call, Event, Throttle, Timing
from fleetmeter_streams.gather import Columns, SeparatorInName
from fleetmeter_streams.rejects import known_fields, why_undecodable
from fleetmeter_warehouse.kinds import throttle
from fleetmeter_warehouse.kinds.call import CALL_COLUMNS, TIMING_COLUMNS

# The column that holds each row's place among all the lines of the batch.
LINE = "line"
# Past this many in one record, unreadable lines are only counted: a record of rubbish must not fill the memory.
REJECTS_PER_RECORD_MAX = 10_000

# Events become columns while they are still in the processor's cache, which is twice as fast as all at the end.
_LINES_PER_PASS = 1_000
_EVENT_BYTES_MIN = len(b'{"type":"timing","id":"1"}')
_CALL_SCHEMA = pa.schema([*CALL_COLUMNS, *TIMING_COLUMNS, (LINE, pa.int64())])
_THROTTLE_SCHEMA = pa.schema([*throttle.KIND.schema, (LINE, pa.int64())])
_NO_TIMING = Timing(id="")
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_decode = msgspec.json.Decoder[Any](reduce(or_, (Call, Timing, Throttle, *control_types().values()))).decode

# Calls, after their lines and before their timings.
_Calls = tuple[list[int], list[Call], list[Timing]]


class Unusable(NamedTuple):
    line: int
    reason: str
    fields: str | None


@dataclass
class Batch:
    calls: pa.Table
    throttles: pa.Table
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
        return _Reader().read(records, any_names=False)
    except SeparatorInName:
        return _Reader().read(records, any_names=True)


@dataclass
class _Reader:
    throttles: list[Throttle] = field(default_factory=list)
    throttle_lines: list[int] = field(default_factory=list)
    controls: list[tuple[int, ControlEvent]] = field(default_factory=list)
    unusable: list[Unusable] = field(default_factory=list)
    record_starts: list[int] = field(default_factory=list)

    def read(self, records: Sequence[bytes], *, any_names: bool) -> Batch:
        calls = Columns(_CALL_SCHEMA, any_names=any_names)
        for events, start, record_starts in self._passes(records):
            self.record_starts += record_starts
            lines, new_calls, timings = _in_pairs(events, start, record_starts) or self._sort_out(
                events, start, set(record_starts)
            )
            calls.add({LINE: lines}, new_calls, timings)
        throttles = Columns(_THROTTLE_SCHEMA, any_names=any_names)
        throttles.add({LINE: self.throttle_lines}, self.throttles)
        return Batch(calls.table(), throttles.table(), self.controls, self.unusable, self.record_starts)

    def _passes(self, records: Sequence[bytes]) -> Iterator[tuple[list[Any], int, list[int]]]:
        """The events of a few records at a time, with the line of the first and those at which the records start."""
        events: list[Event | None] = []
        record_starts: list[int] = []
        start = line = 0
        for record in records:
            record_starts.append(line)
            try:
                events += map(_decode, BytesIO(record))
            except _UNDECODABLE:
                events[line - start :] = self._decode_each(record, line)
            line = start + len(events)
            if len(events) >= _LINES_PER_PASS:
                yield events, start, record_starts
                events, start, record_starts = [], line, []
        yield events, start, record_starts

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
                events.append(None if text.isspace() else _decode(text))
            except _UNDECODABLE as error:
                failures += 1
                if failures <= REJECTS_PER_RECORD_MAX:
                    self.unusable.append(Unusable(start + len(events), why_undecodable(error), known_fields(text)))
                events.append(None)
        if failures > REJECTS_PER_RECORD_MAX:
            reason = f"{failures - REJECTS_PER_RECORD_MAX} more lines up to this one could not be read"
            self.unusable.append(Unusable(start + len(events) - 1, reason, None))
        return events

    def _sort_out(self, events: list[Any], start: int, record_starts: set[int]) -> _Calls:
        """Keep the other events, and return the calls."""
        lines: list[int] = []
        calls: list[Call] = []
        timings: list[Timing] = []
        strays: list[tuple[int, Timing]] = []
        previous: Any = None
        for line, event in enumerate(events, start):
            if type(event) is Call:
                lines.append(line)
                calls.append(event)
                timings.append(_NO_TIMING)
            elif type(event) is Timing:
                if type(previous) is Call and previous.id == event.id and line not in record_starts:
                    timings[-1] = event
                else:
                    strays.append((line, event))
            elif type(event) is Throttle:
                self.throttles.append(event)
                self.throttle_lines.append(line)
            elif event is not None:
                self.controls.append((line, event))
            previous = event
        if strays:
            self._join_strays(strays, lines, calls, timings)
        return lines, calls, timings

    def _join_strays(
        self, strays: list[tuple[int, Timing]], lines: list[int], calls: list[Call], timings: list[Timing]
    ) -> None:
        """Give each timing that is not right after its call to the record's first call of that id that lacks one."""
        record_of = partial(bisect_right, self.record_starts)
        rows_by_id: dict[tuple[int, str], list[int]] = {}
        for row in reversed(range(len(calls))):
            rows_by_id.setdefault((record_of(lines[row]), calls[row].id), []).append(row)
        for line, timing in strays:
            rows = rows_by_id.get((record_of(line), timing.id), [])
            while len(rows) > 1 and timings[rows[-1]] is not _NO_TIMING:
                rows.pop()
            if rows and timings[rows[-1]] is _NO_TIMING:
                timings[rows[-1]] = timing
            elif not rows or timings[rows[-1]] != timing:
                reason = "its call already has another timing" if rows else "no usable call in its record has its id"
                self.unusable.append(Unusable(line, f"a stray timing: {reason}", known_fields(timing)))


def _in_pairs(events: list[Any], start: int, record_starts: list[int]) -> _Calls | None:
    """The calls, if each is followed by its timing and there is nothing else, as in nearly all that proxies send."""
    calls, timings, lines = events[::2], events[1::2], range(start, start + len(events), 2)
    paired = (
        {*map(type, calls)} == {Call}
        and {*map(type, timings)} == {Timing}
        and [call.id for call in calls] == [timing.id for timing in timings]
        and {line % 2 for line in record_starts} == {start % 2}
    )
    return (list(lines), calls, timings) if paired else None
