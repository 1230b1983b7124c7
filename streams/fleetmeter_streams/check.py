"""Checks that take several fields or the clock. The type and range of each field are in its event's struct."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import CLOCK_LEAD_MAX, DURATION_MAX, EARLIEST_TIME, LOCAL_PROVIDER, TOKENS_MAX
from fleetmeter_core.times import MICROSECOND, to_microseconds
from fleetmeter_streams.decode import LINE, Batch, Unusable
from fleetmeter_streams.rejects import known_fields
from fleetmeter_warehouse.columns import Flags, duration_microseconds, flags, integers
from fleetmeter_warehouse.schema import TIME


def check(batch: Batch, now: datetime, call_lead_max: timedelta = CLOCK_LEAD_MAX) -> None:
    """Move the absurd events of a batch to its unusable lines, and settle each call's locality."""
    calls, throttles = batch.calls, batch.throttles
    calls = _without(batch, "call", calls, [*_time_faults(calls, now, call_lead_max), *_token_faults(calls)])
    batch.calls = calls.set_column(calls.column_names.index("locality"), "locality", _locality(calls))
    batch.throttles = _without(batch, "throttle", throttles, list(_time_faults(throttles, now, CLOCK_LEAD_MAX)))
    latest = now + CLOCK_LEAD_MAX
    batch.unusable += [
        Unusable(line, "set_at is in the future", known_fields(event))
        for line, event in batch.controls
        if event.set_at > latest
    ]
    batch.controls = [(line, event) for line, event in batch.controls if event.set_at <= latest]


def nodes_ahead(calls: pa.Table, now: datetime) -> list[str]:
    """The nodes whose clocks are evidently wrong."""
    ahead = integers(calls["ended_at"]) > to_microseconds(now + CLOCK_LEAD_MAX)
    return calls["node"].filter(ahead).unique().to_pylist() if ahead.any() else []


def unusable_rows(event_type: str, rows: pa.Table, reasons: list[str]) -> Iterator[Unusable]:
    # As text, since Python cannot hold every time that a sender can write.
    for index, column in enumerate(rows.schema):
        if column.type == TIME:
            rows = rows.set_column(index, column.name, rows[column.name].cast(pa.string()))
    values = (row for part in rows.to_batches(1_000) for row in part.to_pylist())
    for row, reason in zip(values, reasons, strict=True):
        yield Unusable(row[LINE], reason, known_fields({"type": event_type, **row}))


def _time_faults(events: pa.Table, now: datetime, lead_max: timedelta) -> Iterator[tuple[str, Flags]]:
    ended_us, duration_us = integers(events["ended_at"]), duration_microseconds(events)
    yield f"ended_at is before {EARLIEST_TIME.year}", ended_us < to_microseconds(EARLIEST_TIME)
    yield f"ended_at is over {lead_max.days} days in the future", ended_us > to_microseconds(now + lead_max)
    yield "sent_at is after ended_at", duration_us < 0
    yield f"sent_at is over {DURATION_MAX.days} days before ended_at", duration_us > DURATION_MAX // MICROSECOND


def _token_faults(calls: pa.Table) -> Iterator[tuple[str, Flags]]:
    yield (
        "cached_tokens and cache_write_tokens are more than input_tokens, which must include them",
        integers(calls["cached_tokens"]) + integers(calls["cache_write_tokens"])
        > integers(calls["input_tokens"], null=2 * TOKENS_MAX),
    )
    yield (
        "reasoning_tokens are more than output_tokens, which must include them",
        integers(calls["reasoning_tokens"]) > integers(calls["output_tokens"], null=TOKENS_MAX),
    )


def _without(batch: Batch, event_type: str, events: pa.Table, faults: list[tuple[str, Flags]]) -> pa.Table:
    sound = np.ones(len(events), bool)
    for reason, faulty in faults:
        if (found := faulty & sound).any():
            batch.unusable += unusable_rows(event_type, events.filter(found), [reason] * int(found.sum()))
            sound &= ~found
    return events if sound.all() else events.filter(sound)


def _locality(calls: pa.Table) -> pa.ChunkedArray:
    if not calls["locality"].null_count:
        return calls["locality"]
    local = flags(pc.equal(calls["provider"], LOCAL_PROVIDER)) & flags(calls["credential"].is_null())
    return pc.coalesce(calls["locality"], pc.if_else(local, "local", "remote"))
