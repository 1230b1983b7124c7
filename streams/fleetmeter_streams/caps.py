"""Stage 6: folds the whole fleet's remote calls and throttles into one cap for each credential."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core import aimd
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.events.fields import EARLIEST_TIME
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_core.times import MICROSECOND, from_microseconds, to_microseconds
from fleetmeter_warehouse.caps import Standing, standing_caps
from fleetmeter_warehouse.columns import flags, integers
from fleetmeter_warehouse.kinds.cap import KIND, STATE_COLUMNS
from fleetmeter_warehouse.ledger import Snapshot

# How far from the worker's clock an event may be dated, and still move a cap.
AGE_MAX, LEAD_MAX = timedelta(minutes=5), timedelta(minutes=1)

Span = tuple[datetime, datetime]


class Pushback(NamedTuple):
    ended_us: int
    sent_us: int
    status: int
    sent_under: int | None


def fold_caps(
    snapshot: Snapshot, calls: pa.Table, throttles: pa.Table, rule: AimdSettings, *, from_log: bool = False
) -> pa.Table | None:
    """The rows of kind `cap` that a batch's new calls and throttles add to `snapshot`, if any.

    A cap is about now. So what a wrong clock dated ahead counts for nothing, and nor does old news from a log.
    """
    if not len(throttles) and (not len(calls) or calls["credential"].null_count == len(calls)):
        return None
    now = fleet_clock.now()
    earliest, latest = now - AGE_MAX if from_log else EARLIEST_TIME, now + LEAD_MAX
    rows = _fold(standing_caps(snapshot), calls, throttles, rule, (earliest, latest))
    return pa.Table.from_pylist(rows, KIND.schema) if rows else None


def _dated_within(events: pa.Table, span: Span) -> Any:
    return pc.and_(pc.greater_equal(events["ended_at"], span[0]), pc.less_equal(events["ended_at"], span[1]))


def _fold(
    standing: dict[str, Standing], calls: pa.Table, throttles: pa.Table, rule: AimdSettings, span: Span
) -> list[dict[str, Any]]:
    pushbacks = _pushbacks(throttles, span)
    fresh = Standing(aimd.Cap(rule.start))
    # Clean calls change nothing for a credential at its ceiling, which is where most are.
    used = filter(None, calls["credential"].unique().to_pylist())
    moving = {name for name in used if name in pushbacks or standing.get(name, fresh).cap.calls_max < rule.cap_max}
    clean = _clean_calls(calls, moving, span)
    rows: list[dict[str, Any]] = []
    for credential in sorted(pushbacks.keys() | clean.keys()):
        before = standing.get(credential, fresh)
        cap = aimd.within_bounds(before.cap, rule)
        if cap.last_failure_us > to_microseconds(span[1]):
            # A failure that was stored with a date ahead would swallow every call until then.
            cap = aimd.Cap(cap.calls_max)
        states = _states(cap, rule, pushbacks.get(credential, []), clean.get(credential, np.empty(0, np.int64)))
        rows += _rows(credential, before._replace(cap=cap), states)
    return rows


def _pushbacks(throttles: pa.Table, span: Span) -> dict[str, list[Pushback]]:
    found: dict[str, list[Pushback]] = defaultdict(list)
    if not len(throttles):
        return found
    throttles = throttles.filter(_dated_within(throttles, span))
    for credential, status, out_of_money, too_large, fleet_cap, sent_us, ended_us in zip(
        throttles["credential"].to_pylist(),
        throttles["status"].to_pylist(),
        flags(throttles["out_of_money"]).tolist(),
        flags(throttles["too_large"]).tolist(),
        throttles["fleet_cap"].to_pylist(),
        integers(pc.coalesce(throttles["sent_at"], throttles["ended_at"])).tolist(),
        integers(throttles["ended_at"]).tolist(),
        strict=True,
    ):
        if credential is not None and aimd.is_pushback(status, out_of_money=out_of_money, too_large=too_large):
            found[credential].append(Pushback(ended_us, sent_us, status, fleet_cap))
    return found


def _clean_calls(calls: pa.Table, credentials: set[str], span: Span) -> dict[str, Any]:
    """When these credentials' clean calls ended, in order."""
    if not credentials:
        return {}
    wanted = pc.and_(pc.is_in(calls["credential"], pa.array(credentials)), pc.equal(calls["outcome"], "ok"))
    ends = calls.select(["credential", "ended_at"]).filter(pc.and_(wanted, _dated_within(calls, span)))
    grouped = ends.group_by("credential", use_threads=False).aggregate([("ended_at", "list")])
    return {
        credential: np.sort(integers(times.values))
        for credential, times in zip(grouped["credential"].to_pylist(), grouped["ended_at_list"], strict=True)
    }


def _states(
    cap: aimd.Cap, rule: AimdSettings, pushbacks: list[Pushback], clean_us: Any
) -> Iterator[tuple[int, aimd.Cap, str]]:
    """Each state that the cap passes through, with its time and its cause."""
    pushbacks = sorted(pushbacks)
    runs: list[Any] = np.split(clean_us, np.searchsorted(clean_us, [pushback.ended_us for pushback in pushbacks]))
    for run, pushback in zip(runs, [*pushbacks, None], strict=True):
        for at_us, grown in aimd.after_clean_calls(cap, rule, run):
            cap = grown
            yield at_us, cap, "recovery"
        if pushback is not None:
            cap = aimd.after_pushback(cap, rule, **pushback._asdict())
            yield pushback.ended_us, cap, "429" if pushback.status == 429 else "5xx"


def _rows(credential: str, before: Standing, states: Iterator[tuple[int, aimd.Cap, str]]) -> list[dict[str, Any]]:
    """A row for each change of the cap, and one with no reason if the rest of the state moved on after the last."""
    kept: list[Standing] = []
    last = before
    unsaved = None
    for at_us, cap, cause in states:
        unsaved = (at_us, cap) if cap != last.cap else None
        if cap.calls_max != last.cap.calls_max:
            # Nodes report late and out of order, and the newest row must still be the cap that holds.
            at = from_microseconds(at_us)
            last = Standing(
                cap, last.sequence + 1, max(at, last.changed_at + MICROSECOND) if last.changed_at else at, cause
            )
            kept.append(last)
            unsaved = None
    if unsaved is not None:
        kept.append(Standing(unsaved[1], last.sequence + 1, from_microseconds(unsaved[0])))
    return [
        {"credential": credential, **row._asdict(), "cap": row.cap.calls_max}
        | {name: getattr(row.cap, name) for name in STATE_COLUMNS}
        for row in kept
    ]
