"""Events to Arrow columns, which is a quarter of the worker's time.

Events come a few hundred at a time, while they are still in the processor's cache. For so few, making an Arrow array
costs more than filling it, so each column gathers plain bytes and becomes an array once, at the end.
"""

import struct
from collections.abc import Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any, Protocol

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.control import AMOUNT_MAX, MONEY_PLACES
from fleetmeter_core.events.fields import Event
from fleetmeter_core.times import EPOCH
from fleetmeter_warehouse.schema import COUNTS, MONEY, TAGS, TIME

# No event may hold either: its numbers are not negative, and its names are not empty.
_NULL_NUMBER = -(2**63)
_NULL_NAME = ""
_SEPARATOR = "\0"


class SeparatorInName(Exception):
    """The events must be gathered again, with `any_names`."""


class Columns:
    def __init__(self, schema: pa.Schema, *, any_names: bool) -> None:
        self._schema = schema
        self._kinds: dict[pa.DataType, type[_Column]] = {TIME: _Times, TAGS: _Maps, COUNTS: _Maps, MONEY: _Amounts}
        self._kinds[pa.string()] = _Anything if any_names else _Names
        self._count = 0
        # Most fields are never sent. A column is made when its first value comes.
        self._columns: dict[str, _Column] = {}

    @property
    def names(self) -> frozenset[str]:
        """The columns that have had a value. Events that are added must have a field for each."""
        return frozenset(self._columns)

    def add(self, values: dict[str, tuple[Any, ...]], *sides: Sequence[Event]) -> None:
        """Add rows that have these values and the fields of each side, whose events are all of one type."""
        for events in filter(None, sides):
            columns = zip(*map(msgspec.structs.astuple, events), strict=False)
            values = dict(zip(events[0].__struct_fields__, columns, strict=True)) | values
        nulls = (None,) * len(sides[0])
        for name, column in values.items():
            if name in self._columns:
                self._columns[name].add(column)
            elif column != nulls:
                arrow_type = self._schema.field(name).type
                self._columns[name] = self._kinds.get(arrow_type, _Numbers)(arrow_type)
                self._columns[name].add((None,) * self._count + column)
        self._count += len(nulls)

    def table(self) -> pa.Table:
        nulls = cache(partial(pa.nulls, self._count))
        columns = self._columns
        arrays = [columns[it.name].array() if it.name in columns else nulls(it.type) for it in self._schema]
        return pa.Table.from_arrays(arrays, schema=self._schema)


class _Column(Protocol):
    def __init__(self, arrow_type: pa.DataType) -> None: ...

    def add(self, values: Sequence[Any]) -> None: ...

    def array(self) -> pa.Array: ...


class _Anything:
    def __init__(self, arrow_type: pa.DataType) -> None:
        self._type = arrow_type
        self._parts: list[pa.Array] = []

    def add(self, values: Sequence[Any]) -> None:
        self._parts.append(pa.array(values, self._type, from_pandas=False))

    def array(self) -> pa.Array:
        return pa.concat_arrays(self._parts)


class _Times(_Anything):
    def __init__(self, arrow_type: pa.DataType) -> None:
        # Arrow takes a duration five times as fast as a time with a zone.
        super().__init__(pa.duration("us"))

    def add(self, values: Sequence[Any]) -> None:
        super().add([time and time - EPOCH for time in values])

    def array(self) -> pa.Array:
        return super().array().view(TIME)


class _Amounts(_Anything):
    """Decoding cannot hold a decimal to a range. One that is no amount becomes -1, which the next stage rejects."""

    def add(self, values: Sequence[Any]) -> None:
        super().add([None if amount is None else self._rounded(amount) for amount in values])

    @staticmethod
    def _rounded(amount: Decimal) -> Decimal:
        return round(amount, MONEY_PLACES) if amount.is_finite() and 0 <= amount < AMOUNT_MAX else Decimal(-1)


class _Maps:
    """Calls share few sets of tags, so each map is converted once. Its entries are put in order of name."""

    def __init__(self, arrow_type: pa.DataType) -> None:
        self._type = arrow_type
        # Number 0 is the empty map.
        self._numbers_by_json: dict[bytes, int] = {b"null": 0, b"{}": 0}
        self._sets: list[list[tuple[str, Any]] | None] = [None]
        self._numbers: list[int] = []

    def add(self, values: Sequence[Any]) -> None:
        texts = msgspec.json.Encoder().encode_lines(values).splitlines()
        for text, tags in dict(zip(texts, values, strict=True)).items():
            if text not in self._numbers_by_json:
                self._numbers_by_json[text] = len(self._sets)
                self._sets.append(sorted(tags.items()))
        self._numbers += map(self._numbers_by_json.__getitem__, texts)

    def array(self) -> pa.Array:
        return pa.array(self._sets, self._type).take(np.array(self._numbers, np.int32))


class _Numbers:
    def __init__(self, arrow_type: pa.DataType) -> None:
        self._type = arrow_type
        self._code = "d" if pa.types.is_floating(arrow_type) else "q"
        self._parts: list[bytes] = []

    def add(self, values: Sequence[Any]) -> None:
        try:
            self._parts.append(self._pack(values))
        except struct.error:
            self._parts.append(self._pack([_NULL_NUMBER if value is None else value for value in values]))

    def array(self) -> pa.Array:
        numbers = np.frombuffer(b"".join(self._parts), self._code)
        self._parts.clear()
        return _nullable(numbers, numbers == _NULL_NUMBER).cast(self._type)

    def _pack(self, values: Sequence[Any]) -> bytes:
        return struct.Struct(f"{len(values)}{self._code}").pack(*values)


class _Names:
    def __init__(self, arrow_type: pa.DataType) -> None:
        self._count = 0
        self._parts: list[str] = []

    def add(self, values: Sequence[Any]) -> None:
        self._count += len(values)
        try:
            self._parts.append(_SEPARATOR.join(values))
        except TypeError:
            self._parts.append(_SEPARATOR.join([value or _NULL_NAME for value in values]))

    def array(self) -> pa.Array:
        text = _SEPARATOR.join([*self._parts, ""]).encode()
        self._parts.clear()
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(_SEPARATOR))
        if len(ends) != self._count:
            raise SeparatorInName
        # Names and separators take turns in this array.
        offsets = np.zeros(2 * len(ends) + 1, np.int32)
        offsets[1::2], offsets[2::2] = ends, ends + 1
        both = pa.StringArray.from_buffers(2 * len(ends), pa.py_buffer(offsets), pa.py_buffer(text))
        return pc.take(both, _nullable(np.arange(0, len(both), 2), offsets[:-1:2] == ends), boundscheck=False)


def _nullable(values: np.ndarray, nulls: np.ndarray) -> pa.Array:
    validity = pa.py_buffer(np.packbits(~nulls, bitorder="little")) if nulls.any() else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])
