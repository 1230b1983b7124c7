"""A file of calls is always written together with its summaries, which have its name."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_streams.speed import fold_speed
from fleetmeter_warehouse.columns import sorted_by_time
from fleetmeter_warehouse.kinds import call, node_speed, summary_kinds
from fleetmeter_warehouse.ledger import DataFile
from fleetmeter_warehouse.ledger.files import FileStore, longest_call_s, new_name, split_by_day
from fleetmeter_warehouse.schema import Kind

# So many new calls of one day would be compacted at once, so they are written as compaction would write them.
COMPACT_AT_ONCE_ROWS_MIN = 20_000


def summarized_kinds(*, compacted: bool) -> list[Kind]:
    """The summaries that a file has. One that is not compacted is soon replaced, and has only its speeds."""
    return [node_speed.KIND, *(kind for kind in summary_kinds() if kind.summarize and compacted)]


def summarize(calls: pa.Table, kinds: Sequence[Kind]) -> dict[Kind, pa.Table]:
    if len(kinds) > 1:
        calls = _with_encoded(calls, {name for kind in kinds for name in kind.schema.names if name in DIMENSIONS})
    return {kind: (kind.summarize or fold_speed)(calls) for kind in kinds}


def write_new_calls(store: FileStore, calls: pa.Table) -> list[DataFile]:
    """Write a batch's priced calls. Those of a backlog get their final form, and are not written a second time."""
    files = []
    for _, rows in split_by_day(call.KIND, calls):
        compacted = len(rows) >= COMPACT_AT_ONCE_ROWS_MIN
        files += rewrite_calls(store, sorted_by_time(rows) if compacted else rows, compacted=compacted)
    return files


def rewrite_calls(
    store: FileStore, calls: pa.Table, *, compacted: bool = False, still_true: Sequence[DataFile] = ()
) -> list[DataFile]:
    """Write priced calls, and make their summaries anew. Those of one file may keep some that they had."""
    files, copied = [], {summary.kind for summary in still_true}
    kinds = [kind for kind in summarized_kinds(compacted=compacted) if kind.name not in copied]
    for day, rows in split_by_day(call.KIND, calls):
        files += write_day(store, day, rows, summarize(rows, kinds), compacted=compacted)
    return files + [store.copy(summary, files[0].name) for summary in still_true]


def write_day(
    store: FileStore, day: date, calls: pa.Table, summaries: Mapping[Kind, pa.Table], *, compacted: bool = False
) -> list[DataFile]:
    for field in map(call.KIND.schema.field, ("seen_by", "summed_microseconds")):
        if field.name not in calls.column_names:
            calls = calls.append_column(field, pa.nulls(len(calls), field.type))
    name = new_name(compacted=compacted, note=str(longest_call_s(calls)))
    return [store.write_file(kind, day, name, rows) for kind, rows in {call.KIND: calls, **summaries}.items()]


def _with_encoded(calls: pa.Table, keys: Iterable[str]) -> pa.Table:
    """The summaries share their keys, and hashing a key's texts is the costly part of grouping by it."""
    for key in keys:
        calls = calls.set_column(calls.column_names.index(key), key, pc.dictionary_encode(calls[key]))
    return calls
