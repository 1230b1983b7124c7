"""Checks the books against themselves, one day or one file at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.kind import EventKind
from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.registry import EVENT_KINDS
from fleetmeter_core.events.traffic import CALL
from fleetmeter_core.records import Log
from fleetmeter_core.times import to_microseconds
from fleetmeter_streams.day_rollups import wrong_day_rollups
from fleetmeter_streams.deduplicate import is_voided
from fleetmeter_streams.observed import amendment_due, hours_observed
from fleetmeter_streams.passed_checks import PassedChecks
from fleetmeter_streams.restate import FILES_AT_ONCE, Rules
from fleetmeter_streams.step import GAP_REASON
from fleetmeter_streams.summaries import summarize, summarized_kinds
from fleetmeter_warehouse.columns import differ, integers
from fleetmeter_warehouse.costs import PRICING_COLUMNS, costs
from fleetmeter_warehouse.gpu.stored import Stretch, costed_days
from fleetmeter_warehouse.kinds import dropped_call, gpu_split, summary_kinds, summed_split
from fleetmeter_warehouse.ledger import DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.reports.gaps import lost_calls
from fleetmeter_warehouse.rollups import START, USAGE, roll_up
from fleetmeter_warehouse.schema import Kind
from fleetmeter_warehouse.sql import identifier, open_duckdb, scan
from fleetmeter_warehouse.summed import is_summed

_REBUILD = "`fleetmeter rebuild` mends this."
_DAY = timedelta(days=1)


def differences(
    snapshot: Snapshot,
    since: datetime | None = None,
    *,
    memory: Path | None = None,
    further: Callable[[PassedChecks], Iterable[str]] = lambda passed: (),
) -> Iterator[str]:
    """A sentence for each thing that is wrong. The file `memory` keeps which checks have passed, for the next run."""
    passed, pool = PassedChecks(snapshot.store.storage, memory), ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        all_readable, check_file = True, partial(_check_file, snapshot, Rules(snapshot), passed)
        for readable, found in pool.map(check_file, snapshot.files("call", since)):
            all_readable &= readable
            yield from found
        for file in stray_summaries(snapshot):
            yield f"{file.path} sums up calls that the ledger does not hold. {_REBUILD}"
        if all_readable:
            yield from _repeats(snapshot, since, passed)
            yield from _unlike_observations(snapshot, since, passed)
            yield from wrong_day_rollups(snapshot, since)
            for found in pool.map(partial(_wrong_split, snapshot, passed), _stored_stretches(snapshot, since)):
                yield from found
        yield from further(passed)
    finally:
        pool.shutdown(cancel_futures=True)
        passed.save()
    yield from _recorded_gaps(snapshot, since)
    yield from map(str, lost_calls(snapshot, since))


def stray_summaries(snapshot: Snapshot) -> list[DataFile]:
    names = {file.name for file in snapshot.files("call")}
    return [file for kind in summary_kinds() for file in snapshot.files(kind.name) if file.name not in names]


def _check_file(snapshot: Snapshot, rules: Rules, passed: PassedChecks, file: DataFile) -> tuple[bool, list[str]]:
    """Whether it can be read, and what is wrong with it. After a new price, only its costs are checked again."""
    calls: pa.Table | None = None

    def wrong_contents() -> Iterator[str]:
        nonlocal calls
        calls = snapshot.store.read(file)
        yield from _misfiled(file, calls)
        if is_summed(snapshot, file):
            yield from _wrong_sums(snapshot, file, calls)
        else:
            for kind, due in summarize(calls, summarized_kinds(compacted=file.compacted)).items():
                yield from _wrong_summary(snapshot, file, kind, due)

    def wrong_costs() -> Iterator[str]:
        columns = (*PRICING_COLUMNS, "import_id", "cost")
        return _wrong_costs(file, snapshot.store.read(file, columns) if calls is None else calls, rules)

    try:
        found = passed.run("contents", snapshot.with_summaries(file), (), wrong_contents)
        if not is_summed(snapshot, file):
            found += passed.run("costs", [file], rules.digest, wrong_costs)
    except (OSError, pa.ArrowException) as error:
        return False, [f"{file.path} cannot be read, and held {file.rows:,} calls: {error}"]
    return True, found


def _misfiled(file: DataFile, calls: pa.Table) -> Iterator[str]:
    times_us = integers(calls["ended_at"])
    if len(calls) != file.rows:
        yield f"{file.path} holds {len(calls):,} calls, but {file.rows:,} were committed."
    elif times_us.min() < file.first_us or times_us.max() > file.last_us:
        yield f"{file.path} holds calls outside the times that were committed for it. {_REBUILD}"


def _wrong_costs(file: DataFile, calls: pa.Table, rules: Rules) -> Iterator[str]:
    if voided := int(is_voided(calls, rules.voided_imports).sum()):
        yield f"{file.day}: {voided:,} calls of an import that was undone are still in the books. {_REBUILD}"
    due = costs(calls, rules.book)
    wrong = pa.table({"tenant": calls["tenant"], "cost": calls["cost"], "due": due}).filter(differ(calls["cost"], due))
    for row in wrong.group_by("tenant").aggregate([("cost", "sum"), ("due", "sum"), ([], "count_all")]).to_pylist():
        booked, priced = row["cost_sum"] or Decimal(0), row["due_sum"] or Decimal(0)
        yield (
            f"{file.day}: {row['count_all']:,} calls of tenant {row['tenant']!r} are booked at {booked:f}, but their "
            f"prices give {priced:f}, a difference of {booked - priced:+f}. {_REBUILD}"
        )


def _wrong_sums(snapshot: Snapshot, file: DataFile, sums: pa.Table) -> Iterator[str]:
    """Retention's sums cannot be priced again, but they must add up to what each summary says of their calls."""

    def total(rows: pa.Table, measures: list[str]) -> list[object]:
        rows = rows.rename_columns({"minute": START}) if "minute" in rows.column_names else rows
        return list(roll_up(rows, np.zeros(len(rows), np.int64), (), measures).to_pylist())

    for kind in (*summarized_kinds(compacted=True), dropped_call.KIND):
        try:
            rows = snapshot.store.read(summary) if (summary := snapshot.summary(file, kind.name)) else None
        except OSError, pa.ArrowException:
            rows = None
        measures = [name for name in USAGE if name in kind.schema.names]
        if rows is None or (measures and total(rows, measures) != total(sums, measures)):
            yield f"{file.day}: {kind.name} is lost, or differs from the sums that retention kept. Restore a backup."


def _wrong_summary(snapshot: Snapshot, file: DataFile, kind: Kind, due: pa.Table) -> Iterator[str]:
    summary = snapshot.summary(file, kind.name)
    if summary is None:
        yield f"{file.day}: {file.rows:,} calls are missing from {kind.name}. {_REBUILD}"
    else:
        yield from _wrong_rows(snapshot, summary, kind, due)


def _unlike_observations(snapshot: Snapshot, since: datetime | None, passed: PassedChecks) -> Iterator[str]:
    def check(start: datetime, end: datetime) -> Iterator[str]:
        for hour in hours_observed(snapshot, start, end):
            if due := amendment_due(snapshot, hour):
                yield (
                    f"{hour:%Y-%m-%d %H:%M}: the hour's observations give {len(due.calls):,} calls that are not "
                    f"stored, and not {len(due.stale):,} that are. {_REBUILD}"
                )

    for day in sorted({file.day for file in snapshot.files(OBSERVATION.name, since)}):
        midnight = datetime.combine(day, time(), UTC)
        start, end = max(midnight, since or midnight), midnight + _DAY
        # The observations of one call may lie on both sides of a midnight.
        kinds = OBSERVATION.name, CALL.name, summed_split.KIND.name
        near = [file for kind in kinds for file in snapshot.files(kind, midnight - _DAY, end + _DAY)]
        yield from passed.run("observations", near, start, partial(check, start, end))


def _stored_stretches(snapshot: Snapshot, since: datetime | None) -> Iterator[tuple[Stretch, DataFile]]:
    """A file that is known to be stale is no fault: no report uses it, and a worker replaces it."""
    stored = by_day(snapshot.files("gpu_split"))
    for day in costed_days(snapshot, to_microseconds(since) if since else 0):
        for stretch in (day, *day.hours()):
            if file := stretch.file_among(stored.get(day.day, [])):
                yield stretch, file


def _wrong_split(snapshot: Snapshot, passed: PassedChecks, stored: tuple[Stretch, DataFile]) -> list[str]:
    stretch, file = stored
    files = file, *stretch.files
    return passed.run(
        "split", files, stretch.digest, lambda: _wrong_rows(snapshot, file, gpu_split.KIND, stretch.table())
    )


def _wrong_rows(snapshot: Snapshot, file: DataFile, kind: Kind, due: pa.Table) -> Iterator[str]:
    try:
        stored = snapshot.store.read(file).cast(kind.schema)
    except (OSError, pa.ArrowException) as error:
        yield f"{file.path} cannot be read: {error}. {_REBUILD}"
        return
    due = due.select(kind.schema.names).cast(kind.schema)
    if len(stored) != len(due):
        yield f"{file.day}: {kind.name} has {len(stored):,} rows where the calls give {len(due):,}. {_REBUILD}"
    elif name := next((name for name in due.column_names if not _same(name, stored[name], due[name])), None):
        numeric = any(test(due[name].type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))
        sums = f": {pc.sum(stored[name])} against {pc.sum(due[name])}" if numeric else ""
        yield f"{file.day}: {kind.name}.{name} differs from the calls{sums}. {_REBUILD}"


def _same(name: str, stored: pa.ChunkedArray, due: pa.ChunkedArray) -> bool:
    # Another machine's arithmetic may give a share other last digits. Those are no fault.
    if name.endswith("picoseconds"):
        return bool(np.allclose(stored.to_numpy(), due.to_numpy(), rtol=1e-6, atol=1000, equal_nan=True))
    if pa.types.is_floating(due.type):
        return bool(np.allclose(stored.to_numpy(), due.to_numpy(), rtol=1e-9, atol=0, equal_nan=True))
    return bool(stored.equals(due))


def _repeats(snapshot: Snapshot, since: datetime | None, passed: PassedChecks) -> Iterator[str]:
    def check(kind: EventKind, day: date, files: list[DataFile]) -> Iterator[str]:
        identity = ", ".join(map(identifier, (*kind.identity, kind.time)))
        copies = (
            f"SELECT {identifier(kind.identity[-1])} AS example, count(*) - 1 AS extra "
            f"FROM {scan(snapshot, kind.name, files)} GROUP BY {identity}"
        )
        [(extra, example)] = connection.sql(f"SELECT sum(extra), min(example) FROM ({copies}) WHERE extra").fetchall()
        if extra:
            yield f"{day}: {extra:,} {kind.name}s are stored more than once, such as {example!r}."

    with open_duckdb(snapshot.store.storage) as connection:
        for kind in EVENT_KINDS:
            for day, files in by_day(snapshot.files(kind.name, since)).items():
                yield from passed.run("repeats", files, (), partial(check, kind, day, files))


def _recorded_gaps(snapshot: Snapshot, since: datetime | None) -> Iterator[str]:
    for file in snapshot.files("reject", since):
        rejects = snapshot.store.read(file, ["rejected_at", "reason", "origin"])
        for row in rejects.filter(pc.starts_with(rejects["reason"], GAP_REASON)).to_pylist():
            if since is None or row["rejected_at"] >= since:
                yield f"{row['rejected_at']:%Y-%m-%d %H:%M:%S}: a gap in {row['origin']}: {row['reason']}."


def gaps_ahead(ledger: Ledger, logs: Sequence[Log]) -> Iterator[str]:
    """Records that are gone from a log although the ledger has not read them."""
    for log in logs:
        snapshot = ledger.snapshot()
        position = snapshot.position(log.name)
        chunk = log.read_chunk(position or 0, snapshot.checksum(log.name), 1)
        # A worker that has read on meanwhile has released segments with good reason.
        if chunk and chunk.gap and ledger.snapshot().position(log.name) == position:
            yield f"A gap in {log.name}: {chunk.gap}."
