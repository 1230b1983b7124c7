"""Stage 2: the checks that take several fields or the clock. Decoding has checked each field's type and range."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.control import AMOUNT_MAX
from fleetmeter_core.events.fields import CLOCK_LEAD_MAX, DURATION_MAX, EARLIEST_TIME, WRONG_CLOCK_LEAD_MAX
from fleetmeter_core.events.kind import Counts, EventKind
from fleetmeter_core.events.traffic import CALL, LOCAL_PROVIDER
from fleetmeter_core.times import MICROSECOND, to_microseconds
from fleetmeter_streams.decode import Batch
from fleetmeter_streams.rejects import Unusable, known_fields, unusable_rows
from fleetmeter_warehouse.columns import Flags, flags, integers
from fleetmeter_warehouse.schema import MONEY


def check(batch: Batch, now: datetime, *, from_log: bool = False) -> None:
    """Move the absurd events of a batch to its unusable lines, and fill in what follows from the others' fields."""
    for kind, events in batch.events.items():
        if len(events):
            lead_max = kind.logged_lead_max if from_log else CLOCK_LEAD_MAX
            faults = [
                *_time_faults(kind, events, now, lead_max),
                *kind.checks(_counts_of(events)),
                *_amount_faults(events),
            ]
            sound = _without(batch, kind, events, faults)
            batch.events[kind] = _COMPLETIONS[kind](sound) if kind in _COMPLETIONS else sound
    latest = now + WRONG_CLOCK_LEAD_MAX
    batch.unusable += [
        Unusable(line, "set_at is in the future", known_fields(event))
        for line, event in batch.controls
        if max(event.set_at, event.when) > latest
    ]
    batch.controls = [(line, event) for line, event in batch.controls if max(event.set_at, event.when) <= latest]


def nodes_ahead(calls: pa.Table, now: datetime) -> list[str]:
    """The nodes whose clocks are evidently wrong."""
    ahead = integers(calls["ended_at"]) > to_microseconds(now + CLOCK_LEAD_MAX)
    return calls["node"].filter(ahead).unique().to_pylist() if ahead.any() else []


def _counts_of(events: pa.Table) -> Counts:
    return lambda field, *, null=0: integers(events[field], null=null)


def _time_faults(kind: EventKind, events: pa.Table, now: datetime, lead_max: timedelta) -> Iterator[tuple[str, Flags]]:
    times_us = integers(events[kind.time])
    yield f"{kind.time} is before {EARLIEST_TIME.year}", times_us < to_microseconds(EARLIEST_TIME)
    yield f"{kind.time} is over {lead_max.days} days in the future", times_us > to_microseconds(now + lead_max)
    if kind.start:
        length_us = integers(pc.subtract(events[kind.time], events[kind.start]))
        yield f"{kind.start} is after {kind.time}", length_us < 0
        yield (
            f"{kind.start} is over {DURATION_MAX.days} days before {kind.time}",
            length_us > DURATION_MAX // MICROSECOND,
        )


def _amount_faults(events: pa.Table) -> Iterator[tuple[str, Flags]]:
    for name, amounts in zip(events.column_names, events.columns, strict=True):
        if amounts.type == MONEY and amounts.null_count < len(amounts):
            yield f"{name} must be 0 or more and below {AMOUNT_MAX:,}", flags(pc.less(amounts, 0))


def _without(batch: Batch, kind: EventKind, events: pa.Table, faults: Iterable[tuple[str, Flags]]) -> pa.Table:
    sound = np.ones(len(events), bool)
    for reason, faulty in faults:
        if (found := faulty & sound).any():
            batch.unusable += unusable_rows(kind.name, events.filter(found), [reason] * int(found.sum()))
            sound &= ~found
    return events if sound.all() else events.filter(sound)


def _with_locality(calls: pa.Table) -> pa.Table:
    if not calls["locality"].null_count:
        return calls
    local = flags(pc.equal(calls["provider"], LOCAL_PROVIDER)) & flags(calls["credential"].is_null())
    locality = pc.coalesce(calls["locality"], pc.if_else(local, "local", "remote"))
    return calls.set_column(calls.column_names.index("locality"), "locality", locality)


_COMPLETIONS: dict[EventKind, Callable[[pa.Table], pa.Table]] = {CALL: _with_locality}
