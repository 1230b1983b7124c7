"""Parquet, in which a struct's field is a column such as `usage.prompt_tokens`."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.text import spelling
from fleetmeter_producers.imports.source import BYTES_PER_BATCH, ROWS_PER_BATCH, CellRows, Source, Table

# A file holds a repeated text once, and Arrow copies it for each row, so few are unpacked before their size is known.
_ROWS_PER_PIECE = 256


def parquet_table(source: Source) -> Table:
    try:
        parquet = pq.ParquetFile(source.path)
    except (pa.ArrowInvalid, OSError) as error:
        raise source.refusal(f"the Parquet file is damaged, or nested too deeply: {error}") from None
    source.check_width(parquet.metadata.num_columns)
    header = _leaves(parquet.schema_arrow.empty_table()).column_names
    return Table(header, partial(_read, source, parquet, header))


def _read(source: Source, parquet: pq.ParquetFile, header: list[str], places: Sequence[int]) -> Iterator[CellRows]:
    names, rows_read = [header[place] for place in places], 0
    for batch in _batches(source, parquet, names):
        leaves = _leaves(batch)
        lines = np.arange(1, len(batch) + 1) + rows_read
        rows_read += len(batch)
        columns = [_cells(source, name, leaves[name].combine_chunks()) for name in names]
        yield CellRows(lines, columns, (), rows_read / parquet.metadata.num_rows)


def _batches(source: Source, parquet: pq.ParquetFile, names: list[str]) -> Iterator[pa.Table]:
    pieces, size = [], 0
    for piece in parquet.iter_batches(_ROWS_PER_PIECE, columns=names, use_threads=False):
        if (piece_size := piece.get_total_buffer_size()) > BYTES_PER_BATCH:
            raise source.refusal(
                f"{len(piece)} rows unpack to over {BYTES_PER_BATCH // 2**20} MiB in the columns {', '.join(names)}. "
                "Leave out the one that holds long text, with --map FIELD=."
            )
        pieces.append(piece)
        size += piece_size
        if size >= BYTES_PER_BATCH or len(pieces) * _ROWS_PER_PIECE >= ROWS_PER_BATCH:
            yield pa.Table.from_batches(pieces)
            pieces, size = [], 0
    if pieces:
        yield pa.Table.from_batches(pieces)


def _leaves(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(column.type) for column in table.schema):
        table = table.flatten()
    return table


def _cells(source: Source, name: str, values: pa.Array) -> pa.Array:
    if spelling(name) == "tags" and pa.types.is_nested(values.type):
        cells = values.to_pylist(maps_as_pydicts="lossy")
        return pa.array([None if cell is None else json.dumps(cell, default=str) for cell in cells], pa.string())
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise source.refusal(f"column {name!r} holds {values.type}, which no field can take.") from None
