"""Whole columns of cells to values. Arrow converts a tidy column at once; any other goes through `Conventions`."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_producers.imports.cells import Ambiguous, Conventions

# Each is the method of `Conventions` that reads one cell.
CellKind = Literal["text", "keyword", "flag", "whole", "size", "fraction", "money", "time", "tags", "counts"]

TIME = pa.timestamp("us", "UTC")
ARROW_TYPES: dict[CellKind, pa.DataType] = {
    "text": pa.string(),
    "keyword": pa.string(),
    "flag": pa.bool_(),
    "whole": pa.int64(),
    "size": pa.int64(),
    "fraction": pa.float64(),
    # Amounts stay text, with the digits that they were given.
    "money": pa.string(),
    "time": TIME,
    # JSON objects.
    "tags": pa.string(),
    "counts": pa.string(),
}


def convert(cells: pa.Array, kind: CellKind, conventions: Conventions) -> tuple[pa.Array, dict[int, Exception]]:
    """The values, and what is wrong in each row that has none for that reason."""
    if kind in _TIDY:
        with contextlib.suppress(pa.ArrowInvalid):
            if (values := _TIDY[kind](cells, conventions)) is not None:
                return values, {}
    encoded = cells.fill_null("").dictionary_encode()
    read = getattr(conventions, kind)
    distinct: list[Any] = []
    errors: dict[int, Exception] = {}
    for code, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            value = read(cell)
        except (ValueError, Ambiguous) as error:
            value, errors[code] = None, error
        distinct.append(f"{value:f}" if kind == "money" and value is not None else value)
    codes = np.asarray(encoded.indices)
    faulty = np.flatnonzero(np.isin(codes, list(errors))).tolist()
    return pa.array(distinct, ARROW_TYPES[kind]).take(codes), {row: errors[codes[row]] for row in faulty}


def blanks_to_nulls(cells: pa.Array) -> pa.Array:
    trimmed = pc.ascii_trim_whitespace(cells)
    empty = pc.equal(trimmed, "")
    return pc.if_else(empty, None, trimmed) if empty.true_count else trimmed


def _tidy_text(cells: pa.Array, conventions: Conventions) -> pa.Array | None:
    return None if pc.ascii_is_printable(cells).false_count else cells


def _tidy_wholes(cells: pa.Array, conventions: Conventions) -> pa.Array | None:
    return None if pc.ascii_is_decimal(cells).false_count else cells.cast(pa.int64())


def _tidy_fractions(cells: pa.Array, conventions: Conventions) -> pa.Array | None:
    if (conventions.decimal_mark or conventions.likely_decimal_mark) != ".":
        return None
    values = cells.cast(pa.float64())
    return None if pc.is_finite(values).false_count else values


def _tidy_amounts(cells: pa.Array, conventions: Conventions) -> pa.Array | None:
    if (conventions.decimal_mark or conventions.likely_decimal_mark) != ".":
        return None
    return None if pc.match_substring_regex(cells, r"^(0|[1-9]\d*)(\.\d+)?$").false_count else cells


def _tidy_times(cells: pa.Array, conventions: Conventions) -> pa.Array | None:
    if conventions.time_format:
        return None
    try:
        # Arrow is slow to give up on a column, so one cell tells whether they have offsets.
        cells.drop_null()[:1].cast(pa.timestamp("ns"))
    except pa.ArrowInvalid:
        times = cells.cast(pa.timestamp("ns", "UTC"))
    else:
        times = _in_zone(cells.cast(pa.timestamp("ns")).cast(pa.timestamp("us"), safe=False), conventions.zone)
    return times.cast(TIME, safe=False)


def _in_zone(clock_times: pa.Array, zone: ZoneInfo) -> pa.Array:
    """Arrow's `assume_timezone` goes by the system's rules, which may be older than those that reports go by."""
    minutes = pc.floor_temporal(clock_times, unit="minute").dictionary_encode()
    offsets = pa.array(map(zone.utcoffset, minutes.dictionary.to_pylist()), pa.duration("us"))
    return pc.subtract(clock_times, offsets.take(minutes.indices))


_TIDY: dict[CellKind, Callable[[pa.Array, Conventions], pa.Array | None]] = {
    "text": _tidy_text,
    "whole": _tidy_wholes,
    "fraction": _tidy_fractions,
    "money": _tidy_amounts,
    "time": _tidy_times,
}
