"""A file of calls is always written together with its summaries, which have its name."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date

import pyarrow as pa

from fleetmeter_streams.speed import fold_speed
from fleetmeter_warehouse.kinds import call, node_speed, summary_kinds
from fleetmeter_warehouse.ledger import DataFile
from fleetmeter_warehouse.ledger.files import FileStore, longest_call_s, new_name, split_by_day
from fleetmeter_warehouse.schema import Kind


def summarizers(*, compacted: bool) -> dict[Kind, Callable[[pa.Table], pa.Table]]:
    """How each summary of a file is made. A file that is not compacted is soon replaced, and has only its speeds."""
    others = {kind: kind.summarize for kind in summary_kinds() if kind.summarize and compacted}
    return {node_speed.KIND: fold_speed, **others}


def write_day(
    store: FileStore, day: date, calls: pa.Table, summaries: Mapping[Kind, pa.Table], *, compacted: bool = False
) -> list[DataFile]:
    for field in map(call.KIND.schema.field, ("seen_by", "summed_microseconds")):
        if field.name not in calls.column_names:
            calls = calls.append_column(field, pa.nulls(len(calls), field.type))
    name = new_name(compacted=compacted, note=str(longest_call_s(calls)))
    return [store.write_file(kind, day, name, rows) for kind, rows in {call.KIND: calls, **summaries}.items()]


def rewrite_calls(
    store: FileStore, calls: pa.Table, *, compacted: bool = False, still_true: Sequence[DataFile] = ()
) -> list[DataFile]:
    """Write priced calls, and make their summaries anew. Those of one file may keep some that they had."""
    files, copied = [], {summary.kind for summary in still_true}
    made = {kind: summarize for kind, summarize in summarizers(compacted=compacted).items() if kind.name not in copied}
    for day, rows in split_by_day(call.KIND, calls):
        summaries = {kind: summarize(rows) for kind, summarize in made.items()}
        files += write_day(store, day, rows, summaries, compacted=compacted)
    return files + [store.copy(summary, files[0].name) for summary in still_true]
