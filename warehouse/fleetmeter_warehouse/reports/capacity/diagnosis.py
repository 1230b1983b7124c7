"""A verdict for each local model on each node."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa

from fleetmeter_core.capacity import verdicts
from fleetmeter_core.capacity.speeds import Cell
from fleetmeter_core.capacity.verdicts import Diagnosis, Evidence, Load, Overlap
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.reports.capacity.queries import (
    DEFAULT_SPAN,
    fetch,
    fetch_file_groups,
    recorded_range,
    table_of,
)
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader

# A change of speed is dated to the shortest of these periods that cuts the range into no more than PERIODS_MAX.
PERIODS_S = (1, 10, 60, 300, 900, 3600, 6 * 3600, 86_400, 7 * 86_400)
PERIODS_MAX = 180
# A server's slots are counted from its calls this near the last one that waited in it.
OVERLAP_REACH = timedelta(minutes=15)

_RULES = {
    "long_wait_min_ms": verdicts.LONG_WAIT_MIN_MS,
    "long_wait_share": verdicts.LONG_WAIT_SHARE,
    "long_prompt_tokens": verdicts.LONG_PROMPT_TOKENS,
}
_CELL_COLUMNS = ("period_us", "level", "speed_calls", "log_tps", "log_tps_squared", "log_concurrency")


def diagnosis(reader: Reader, period: TimeRange, node: str | None = None, model: str | None = None) -> pa.Table:
    """Worst first. A node is compared with the others even if only it is asked for."""
    since, until = recorded_range(reader.snapshot, period)
    stacks = _stacks(reader, since, until, model)
    loads = {(stack["node"], stack["model"]): Load(*(stack[name] for name in Load._fields)) for stack in stacks}
    overlaps = _overlaps(reader, [stack for stack in stacks if loads[stack["node"], stack["model"]].waits_in_server])
    fleet = [
        Evidence(
            *key,
            hardware=stack["hardware"],
            quantization=stack["quantization"],
            load=load,
            cells=sorted(map(Cell._make, zip(*(stack[name] or () for name in _CELL_COLUMNS), strict=True))),
            since_us=to_microseconds(since),
            overlap=overlaps.get(key),
        )
        for stack, (key, load) in zip(stacks, loads.items(), strict=True)
    ]
    return table_of(Diagnosis, [each for each in verdicts.diagnose(fleet) if node in (None, each.node)])


def _stacks(reader: Reader, since: datetime, until: datetime, model: str | None) -> list[dict[str, Any]]:
    past = min(since, until - DEFAULT_SPAN)
    files = reader.snapshot.files("call", past, until)
    first_us = max(min((file.first_us for file in files), default=0), to_microseconds(past))

    def cells(start: datetime, end: datetime) -> pa.Table:
        period_us = _period_us(to_microseconds(end) - max(first_us, to_microseconds(start)))
        return fetch_file_groups(reader, "cells", TimeRange(start, end), period_us=period_us, model=model, **_RULES)

    evidence = fetch(reader, "evidence", [], {"since": since}, past=cells(past, since), present=cells(since, until))
    stacks: list[dict[str, Any]] = evidence.to_pylist()
    return stacks


def _period_us(span_us: int) -> int:
    return 10**6 * next(
        (period_s for period_s in PERIODS_S if span_us <= PERIODS_MAX * period_s * 10**6), PERIODS_S[-1]
    )


def _overlaps(reader: Reader, stacks: Sequence[dict[str, Any]]) -> dict[tuple[str, str], Overlap]:
    if not stacks:
        return {}
    windows = [
        {
            "node": stack["node"],
            "model": stack["model"],
            "since": stack["last_wait_at"] - OVERLAP_REACH,
            "until": stack["last_wait_at"] + OVERLAP_REACH,
        }
        for stack in stacks
    ]
    files = {file for window in windows for file in reader.snapshot.files("call", window["since"], window["until"])}
    rows = fetch(reader, "overlaps", list(files), {}, windows=pa.Table.from_pylist(windows)).to_pylist()
    return {(row["node"], row["model"]): Overlap(row["sent"], row["running"]) for row in rows}
