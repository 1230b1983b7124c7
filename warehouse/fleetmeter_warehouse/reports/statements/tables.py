"""Whole numbers of any size, on their way between Arrow and Python."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

# How DuckDB gives a sum of integers.
WHOLE = pa.decimal128(38, 0)

_ROWS_AT_ONCE = 4_096


def whole_rows(rows: pa.Table) -> Iterator[dict[str, Any]]:
    """Like `to_pylist`, with an `int` for each WHOLE number."""
    names = rows.column_names
    for batch in rows.to_batches(_ROWS_AT_ONCE):
        yield from (dict(zip(names, row, strict=True)) for row in zip(*map(_values, batch.columns), strict=True))


def in_smallest_units(values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """A column whose decimals, if it has any, are given as whole numbers of their last place, such as cents."""
    if not pa.types.is_decimal(data_type):
        return pa.array(values, data_type)
    try:
        return pa.array(values, pa.int64()).cast(WHOLE).view(data_type)
    except OverflowError:
        return pa.array(values, WHOLE).view(data_type)


def label_names(labels: Sequence[str]) -> list[str]:
    """The columns that `label_parts` selects."""
    return [f"label_{number}" for number in range(len(labels))]


def _values(column: pa.Array) -> list[Any]:
    if column.type != WHOLE:
        return list(column.to_pylist())
    # Python's decimals take ten times as long to make.
    with suppress(pa.ArrowInvalid):
        return list(column.cast(pa.int64()).to_pylist())
    return list(map(int, column.to_pylist()))
