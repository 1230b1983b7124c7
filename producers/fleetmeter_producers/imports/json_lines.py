"""JSON Lines or one array of objects, in which a nested field is a column such as `usage.prompt_tokens`."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from fleetmeter_producers.imports.headers import HEADER_ROW_MAX
from fleetmeter_producers.imports.source import (
    BYTES_PER_BATCH,
    FAULTS_MAX,
    ROWS_PER_BATCH,
    CellRows,
    Fault,
    Source,
    Table,
)

# An array is held in memory whole.
ARRAY_BYTES_MAX = 64 * 2**20

_TO_LINES = "`jq -c '.[]'` puts each row on a line."
_ARRAY_START = re.compile(r"\ufeff?\s*\[\s*[{\]]")
_DEPTH_MAX = 4
# A longer name is data, such as a prompt used as a key, and each field below it would repeat it.
_PARENT_NAME_LENGTH_MAX = 512

# Numbers with a fraction stay text, so that no float comes between a price and its digits.
_decode_object = msgspec.json.Decoder(dict[str, Any], float_hook=str).decode
_decode_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def is_json_lines(source: Source) -> bool:
    top = top_lines(source)
    if top and top[0] == "{":
        raise source.refusal(f"this is one JSON document, not JSON Lines. {_TO_LINES}")
    return _is_array(source) or any(_is_object(line) for line in top)


def top_lines(source: Source) -> list[str]:
    """An array has none, since it may be one very long line."""
    if _is_array(source):
        return []
    return [line.strip() for line, _ in islice(source.text_lines("replace"), HEADER_ROW_MAX) if not line.isspace()]


def json_table(source: Source) -> Table:
    # A field may first appear on the last line.
    names: dict[str, None] = {}
    faults = 0
    for line, _ in _lines(source):
        if isinstance(row := _row(line), dict):
            names |= dict.fromkeys(row)
            source.check_width(len(names))
        elif row and (faults := faults + 1) > FAULTS_MAX:
            break
    if not names:
        first = next((row for line in top_lines(source)[:1] if (row := _row(line))), "its objects are empty")
        raise source.refusal(f"no field can be read: {first}.")
    return Table(list(names), partial(_read, source, list(names)))


def _is_array(source: Source) -> bool:
    with source.opened() as (stream, _):
        return bool(_ARRAY_START.match(stream.read(1024).decode(source.encoding, "replace")))


def _lines(source: Source) -> Iterator[tuple[str, float]]:
    """An array's items stand for lines."""
    if not _is_array(source):
        yield from source.text_lines()
        return
    with source.opened() as (stream, _):
        content = stream.read(ARRAY_BYTES_MAX + 1)
    if len(content) > ARRAY_BYTES_MAX:
        raise source.refusal(f"it is one JSON array of over {ARRAY_BYTES_MAX // 2**20} MiB. {_TO_LINES}")
    try:
        items = msgspec.json.decode(content.decode(source.encoding).removeprefix("\ufeff"), type=list[msgspec.Raw])
    except UnicodeError:
        raise source.wrong_encoding() from None
    except (ValueError, RecursionError) as error:
        raise source.refusal(f"this is not a whole JSON array: {error}.") from None
    for number, item in enumerate(items):
        yield bytes(item).decode(), number / len(items)


def _is_object(line: str) -> bool:
    try:
        _decode_names(line)
    except RecursionError:
        return True
    except ValueError:
        return False
    return True


def _row(line: str) -> dict[str, Any] | str | None:
    """Its fields, or why it has none, or None if it is empty."""
    if line.isspace():
        return None
    try:
        return _flattened(_decode_object(line))
    except RecursionError:
        return "the JSON is nested too deeply"
    except ValueError:
        return "the line is not a JSON object"


def _flattened(row: dict[str, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if type(value) is dict and depth < _DEPTH_MAX and len(name) <= _PARENT_NAME_LENGTH_MAX:
            flat |= _flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = value
    return flat


def _read(source: Source, header: list[str], places: Sequence[int]) -> Iterator[CellRows]:
    names = [header[place] for place in places]
    rows: dict[int, list[str | None]] = {}
    faults: list[Fault] = []
    size = 0
    for number, (line, share_read) in enumerate(_lines(source), 1):
        if isinstance(row := _row(line), dict):
            rows[number] = [None if cell is None else str(cell) for cell in map(row.get, names)]
        elif row:
            faults.append(Fault(number, row))
        size += len(line)
        if len(rows) + len(faults) >= ROWS_PER_BATCH or size >= BYTES_PER_BATCH:
            yield _batch(rows, len(names), faults, share_read)
            rows, faults, size = {}, [], 0
    yield _batch(rows, len(names), faults, 1)


def _batch(rows: dict[int, list[str | None]], width: int, faults: list[Fault], share_read: float) -> CellRows:
    columns = [pa.array([row[place] for row in rows.values()], pa.string()) for place in range(width)]
    return CellRows(np.array(list(rows), np.int64), columns, faults, share_read)
