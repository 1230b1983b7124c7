"""A verdict for each local model on each node."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa

from fleetmeter_core.capacity import faults, verdicts
from fleetmeter_core.capacity.evidence import Evidence, Failures, Load, Overlap
from fleetmeter_core.capacity.speeds import Cell
from fleetmeter_core.capacity.verdicts import Diagnosis
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_core.work import Work
from fleetmeter_warehouse.reports.capacity.hardware import Hardware
from fleetmeter_warehouse.reports.capacity.queries import (
    DEFAULT_SPAN,
    CallWindow,
    fetch,
    fetch_file_groups,
    fetch_windows,
    recorded_range,
    table_of,
)
from fleetmeter_warehouse.reports.capacity.rates import fitted_servers, start_of_last_calls
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters

# A change of speed is dated to the shortest of these periods that cuts the range into no more than PERIODS_MAX.
PERIODS_S = (1, 10, 60, 300, 900, 3600, 6 * 3600, 86_400, 7 * 86_400)
PERIODS_MAX = 180
# A large fleet gets longer periods, so that all of its models on all of its nodes have about this many in all.
FLEET_PERIODS_MAX = 100_000
# A server's slots are counted from its calls this near the last one that waited in it.
OVERLAP_REACH = timedelta(minutes=15)

_RULES = {
    "long_wait_min_ms": verdicts.LONG_WAIT_MIN_MS,
    "long_wait_share": verdicts.LONG_WAIT_SHARE,
    "long_prompt_tokens": verdicts.LONG_PROMPT_TOKENS,
    "failed_in_a_row": faults.FAILED_CALLS_MIN,
}
_CELL_COLUMNS = ("period_us", "level", "speed_calls", "log_tps", "log_tps_squared", "log_concurrency", *Work._fields)

# One model on one node: a row of evidence.sql.
Stack = dict[str, Any]


def diagnosis(reader: Reader, period: TimeRange, node: str | None = None, model: str | None = None) -> pa.Table:
    """Worst first. A node is compared with the others even if only it is asked for."""
    since, until = recorded_range(reader.snapshot, period)
    stacks = _stacks(reader, since, until, node, model)
    judged = [stack for stack in stacks.values() if node in (None, stack["node"])]
    overlaps = _overlaps(reader, [stack for stack in judged if _load(stack).waits_in_server])
    hardware = Hardware(reader, since, until)
    fleet = (
        _evidence(stack, hardware, since, overlaps.get(key)) for key, stack in reader.until_stopped(stacks.items())
    )

    def fit_rates(suspects: Sequence[tuple[Evidence, Sequence[Cell]]]) -> list[Work | None]:
        windows = [
            CallWindow(
                each.node,
                each.model,
                from_microseconds(start_of_last_calls((cell.period_us, cell.calls) for cell in era)),
                stacks[each.node, each.model]["last_at"],
            )
            for each, era in suspects
        ]
        return [server.rates if server else None for server in fitted_servers(reader, windows)]

    return table_of(Diagnosis, verdicts.diagnose(fleet, fit_rates, reader.check_not_stopped, node))


def _load(stack: Stack) -> Load:
    return Load(*(stack[name] for name in Load._fields))


def _evidence(stack: Stack, hardware: Hardware, since: datetime, overlap: Overlap | None) -> Evidence:
    node, model = stack["node"], stack["model"]
    cards = hardware.card_names(node)
    gpus = hardware.own_gpus(node, model, stack["upstream"], stack["last_at"]) or stack["server_gpus"] or len(cards)
    return Evidence(
        node,
        model,
        hardware=stack["hardware"] or (cards[0] if len(set(cards)) == 1 else None),
        quantization=stack["quantization"],
        load=_load(stack),
        cells=sorted(map(Cell._make, zip(*(stack[name] or () for name in _CELL_COLUMNS), strict=True))),
        since_us=to_microseconds(since),
        overlap=overlap,
        gpus=float(gpus) or None,
        failures=Failures(**stack["failures"]),
        throttling=hardware.throttling(node),
        kv_caches=hardware.kv_caches(node, model),
    )


def _stacks(
    reader: Reader, since: datetime, until: datetime, node: str | None, model: str | None
) -> dict[tuple[str, str], Stack]:
    """Those that were asked for, and the same models on other nodes."""
    fleet = added_up([fetch_file_groups(reader, "stacks", TimeRange(since, until))], ())
    named = {"node": node, "model": model}
    asked = fleet.filter(
        Filters.of({name: [value] for name, value in named.items() if value is not None}).passes(fleet)
    )
    reader.check_size(len(asked))
    if not len(asked):
        return {}
    models = None if node is None and model is None else tuple(sorted(set(asked["model"].to_pylist())))
    periods_max = min(PERIODS_MAX, FLEET_PERIODS_MAX / len(fleet))
    past = min(since, until - DEFAULT_SPAN)
    files = reader.snapshot.files("call", past, until)
    first_us = max(min((file.first_us for file in files), default=0), to_microseconds(past))

    def cells(start: datetime, end: datetime) -> pa.Table:
        period_us = _period_us((to_microseconds(end) - max(first_us, to_microseconds(start))) / periods_max)
        return fetch_file_groups(reader, "cells", TimeRange(start, end), period_us=period_us, models=models, **_RULES)

    parameters = {"since": since, "latest_calls": faults.LATEST_CALLS}
    parts = {"cell_columns": str(list(_CELL_COLUMNS))}
    evidence = fetch(reader, "evidence", [], parameters, parts, past=cells(past, since), present=cells(since, until))
    return {(stack["node"], stack["model"]): stack for stack in reader.rows_of(evidence)}


def _period_us(least_us: float) -> int:
    return 10**6 * next((period_s for period_s in PERIODS_S if least_us <= period_s * 10**6), PERIODS_S[-1])


def _overlaps(reader: Reader, stacks: Sequence[Stack]) -> dict[tuple[str, str], Overlap]:
    windows = [
        CallWindow(
            each["node"], each["model"], each["last_wait_at"] - OVERLAP_REACH, each["last_wait_at"] + OVERLAP_REACH
        )
        for each in stacks
    ]
    rows = fetch_windows(reader, "overlaps", windows).to_pylist()
    return {(row["node"], row["model"]): Overlap(row["sent"], row["running"]) for row in rows}
