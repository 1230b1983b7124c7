"""Keeps the ledger's calls in step with its observations.

Each group of observations has one row in `calls`, unless the call was stored as such, as by our proxy. Whatever joins
a group later replaces that row, in the commit that stores it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.traffic import CALL
from fleetmeter_core.quantities import TOKEN_COUNTS
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_streams.correlate import CLOSE_US, CORRELATING_COLUMNS, ID_PREFIX, SKEW_MAX_US, correlate
from fleetmeter_streams.dropped import is_near_sums
from fleetmeter_streams.merge import merged_calls
from fleetmeter_streams.price import price
from fleetmeter_streams.reassign import sent_tenants
from fleetmeter_streams.restate import Rules
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.columns import MINUTE_US, Flags, Integers, flags, group_rows, integers
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import Change, DataFile, Snapshot

# A new row can take another's partner, which then finds a new one. These reach well beyond such a chain.
_REACH_US, _CLOSE_REACH_US = 2 * SKEW_MAX_US, 4 * CLOSE_US
_HOUR_US = 60 * MINUTE_US
_IDS = ("response_id", "gateway_call_id", "trace_id")
_CHECKED = ("id", "ended_at", "sent_at", "node", "provider", "model", "outcome", *TOKEN_COUNTS, "seen_by")


@dataclass
class Amendment:
    # The id and the end of each stored call that must go.
    stale: pa.Table
    # Not yet priced.
    calls: pa.Table

    def add_to(self, change: Change, snapshot: Snapshot, rules: Rules) -> None:
        """The change may already replace some files of calls."""
        ends_us, stale = np.sort(integers(self.stale["ended_at"])), _identities(self.stale)
        for file in _files_near([*snapshot.files(CALL.name), *change.added], CALL.name, ends_us, 0):
            if file in change.removed:
                continue
            stored = snapshot.store.read(file, ["id", "ended_at", "seen_by"])
            gone = flags(stored["seen_by"].is_valid()) & _is_near(integers(stored["ended_at"]), ends_us, 0)
            gone[gone] = flags(pc.is_in(_identities(stored.filter(gone)), stale))
            if gone.any():
                change.removed += snapshot.with_summaries(file) if snapshot.holds(file) else []
                change.added[:] = [other for other in change.added if other.name != file.name]
                kept = snapshot.store.read(file).filter(~gone)
                change.added += rewrite_calls(snapshot.store, kept, compacted=file.compacted)
        if len(self.calls):
            change.added += rewrite_calls(snapshot.store, price(self.calls, rules.book, rules.moves))


def amendment_for(snapshot: Snapshot, observations: pa.Table, calls: pa.Table) -> Amendment | None:
    """What these new observations and new calls do to the calls that are made of observations."""
    if not (len(observations) or (len(calls) and snapshot.files(OBSERVATION.name))):
        return None
    ends_us = np.sort(np.append(integers(observations["ended_at"]), integers(calls["ended_at"])))
    if not (len(observations) or _files_near(snapshot.all_files(), OBSERVATION.name, ends_us, _REACH_US)):
        return None
    stored = _Neighbours(snapshot, ends_us, _REACH_US)
    arriving = pa.concat_tables([_for_correlating(observations), _for_correlating(calls.filter(_is_direct(calls)))])
    related = np.flatnonzero(_related(stored.rows, arriving))
    both = pa.concat_tables([stored.rows.take(related), arriving])
    before, after = (set(_observed_only(rows)) for rows in (both.slice(0, len(related)), both))
    if before == after:
        return None
    # Only observations are read whole, so a direct call's number is skipped.
    whole = pa.concat_tables([stored.observations(related), observations.select(_COLUMNS)])
    numbers = (flags(both["sender"].is_valid()).cumsum() - 1).tolist()
    stale, fresh = (
        _calls_of(whole, [[numbers[row] for row in group] for group in sorted(groups)])
        for groups in (before - after, after - before)
    )
    return Amendment(_away_from_sums(snapshot, stale), _away_from_sums(snapshot, fresh))


def hours_observed(
    snapshot: Snapshot, since: datetime | None = None, until: datetime | None = None
) -> Iterator[datetime]:
    """Those that hold observations, or calls that were made of some."""
    hours: set[int] = set()
    days = {file.day for file in snapshot.files(OBSERVATION.name, since, until)}
    for file in (*snapshot.files(OBSERVATION.name, since, until), *snapshot.files(CALL.name, since, until)):
        if file.day in days:
            hours.update(np.unique(integers(snapshot.store.read(file, ["ended_at"])[0]) // _HOUR_US).tolist())
    return (from_microseconds(hour * _HOUR_US) for hour in sorted(hours))


def amendment_due(snapshot: Snapshot, hour: datetime) -> Amendment | None:
    """Make an hour's calls anew from its observations, and compare them with the stored ones."""
    middle_us = np.array([to_microseconds(hour) + _HOUR_US // 2])

    def in_hour(calls: pa.Table) -> pa.Table:
        return calls.filter(integers(calls["ended_at"]) // _HOUR_US == middle_us[0] // _HOUR_US)

    near = _Neighbours(snapshot, middle_us, _HOUR_US // 2 + _REACH_US)
    due = in_hour(_calls_of(near.observations(np.arange(len(near.rows))), _observed_only(near.rows)))
    columns = [*_CHECKED, "tenant", "original_tenant"]
    files = _files_near(snapshot.all_files(), CALL.name, middle_us, _HOUR_US // 2)
    parts = (in_hour(snapshot.store.read(file, columns)) for file in files)
    stored = pa.concat_tables([all_kinds()[CALL.name].schema.empty_table().select(columns), *parts])
    stored = stored.filter(stored["seen_by"].is_valid())
    stored, due = _away_from_sums(snapshot, stored), _away_from_sums(snapshot, due)
    have, want = _digests(stored), _digests(due)
    stale, missing = stored.filter(~flags(pc.is_in(have, want))), due.filter(~flags(pc.is_in(want, have)))
    return Amendment(stale, missing) if len(stale) or len(missing) else None


_SCHEMA = all_kinds()[OBSERVATION.name].schema
_COLUMNS = _SCHEMA.names


class _Neighbours:
    """The stored observations, and after them the direct calls, that end within reach of some times."""

    def __init__(self, snapshot: Snapshot, ends_us: Integers, reach_us: int) -> None:
        self._store = snapshot.store
        # Where each part of the observations was read: its file, row group and rows.
        self._places: list[tuple[DataFile, int, Integers]] = []
        parts = [_for_correlating(_SCHEMA.empty_table())]
        for kind in (OBSERVATION, CALL):
            names = [name for name in CORRELATING_COLUMNS if name in all_kinds()[kind.name].schema.names]
            for file in _files_near(snapshot.files(kind.name), kind.name, ends_us, reach_us):
                with self._store.open(file) as reader:
                    for group, first_us, last_us in reader.time_spans():
                        if not _spans_any(first_us, last_us, ends_us, reach_us):
                            continue
                        wanted = _is_near(integers(reader.read(["ended_at"], group)[0]), ends_us, reach_us)
                        if kind is CALL:
                            wanted &= _is_direct(reader.read(["import_id", "seen_by"], group))
                        else:
                            self._places.append((file, group, np.flatnonzero(wanted)))
                        if wanted.any():
                            parts.append(_for_correlating(reader.read(names, group).filter(wanted)))
        self.rows = pa.concat_tables(parts)

    def observations(self, numbers: Integers) -> pa.Table:
        """Those among these rows, with all their columns."""
        parts, start = [_SCHEMA.empty_table()], 0
        for file, group, rows in self._places:
            chosen = numbers[(numbers >= start) & (numbers < start + len(rows))] - start
            start += len(rows)
            if len(chosen):
                with self._store.open(file) as reader:
                    parts.append(reader.read(_COLUMNS, group).take(rows[chosen]).cast(_SCHEMA))
        return pa.concat_tables(parts)


def _away_from_sums(snapshot: Snapshot, calls: pa.Table) -> pa.Table:
    """The others stay as they are stored, since retention may have dropped some of what they were made from."""
    near = is_near_sums(snapshot, calls)
    return calls.filter(~near) if near.any() else calls


def _is_direct(calls: pa.Table) -> Flags:
    """An import can be undone, so it must not stand in for what was observed."""
    is_made = flags(calls["seen_by"].is_valid()) if "seen_by" in calls.column_names else False
    return ~(flags(calls["import_id"].is_valid()) | is_made)


def _for_correlating(rows: pa.Table) -> pa.Table:
    def column(name: str) -> pa.ChunkedArray | pa.Array:
        return rows[name] if name in rows.column_names else pa.nulls(len(rows), _SCHEMA.field(name).type)

    return pa.table({name: column(name) for name in CORRELATING_COLUMNS})


def _related(stored: pa.Table, arriving: pa.Table) -> Flags:
    """The stored rows that the arriving ones could be grouped with, and those that these could."""
    related = np.zeros(len(stored), bool)
    if len(pa.chunked_array([*stored["sender"].chunks, *arriving["sender"].chunks], pa.string()).unique()) == 1:
        return related
    ends_us, tokens, found = integers(stored["ended_at"]), _token_keys(stored), arriving
    unsure = _unsure_token_keys(
        stored.filter(_is_near(ends_us, np.sort(integers(arriving["ended_at"])), 3 * _CLOSE_REACH_US)), arriving
    )
    for by_tokens in (True, False, True, False, False) if len(unsure) else (False, False):
        reached = np.zeros(len(stored), bool)
        for name in _IDS:
            if found[name].null_count < len(found):
                reached |= flags(pc.is_in(stored[name], found[name].drop_null()))
        if by_tokens:
            is_close = _is_near(ends_us, np.sort(integers(found["ended_at"])), _CLOSE_REACH_US)
            reached |= is_close & np.isin(tokens, np.intersect1d(unsure, _token_keys(found)))
        related |= reached
        found = stored.filter(related)
    return related


def _unsure_token_keys(*parts: pa.Table) -> Integers:
    """The counts that rows may be paired by. Where all rows with a count have ids of one shape, the ids decide."""
    rows = pa.concat_tables(parts)
    ids, tokens = rows["response_id"], _token_keys(rows)
    prefixes = pc.struct_field(pc.extract_regex(ids, ID_PREFIX.pattern), 0)
    keys, shapes = np.unique(tokens[group_rows(tokens, prefixes, pc.utf8_length(ids)).first_rows], return_counts=True)
    return np.union1d(keys[shapes > 1], tokens[flags(ids.is_null())])


def _token_keys(rows: pa.Table) -> Integers:
    return integers(rows["input_tokens"]) * 1_000_003 + integers(rows["output_tokens"])


def _observed_only(rows: pa.Table) -> list[tuple[int, ...]]:
    is_observation = flags(rows["sender"].is_valid()).tolist()
    return [group for group in correlate(rows) if all(is_observation[row] for row in group)]


def _calls_of(observations: pa.Table, groups: Sequence[Sequence[int]]) -> pa.Table:
    if groups:
        return merged_calls(observations, groups)
    return all_kinds()[CALL.name].schema.empty_table().drop_columns(["original_tenant", "cost"])


def _identities(calls: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(calls["id"], calls["ended_at"].cast(pa.int64()).cast(pa.string()), "\0")


def _digests(calls: pa.Table) -> pa.ChunkedArray:
    values = (*(calls[name].cast(pa.string()) for name in _CHECKED), sent_tenants(calls))
    return pc.binary_join_element_wise(*values, "\0", null_handling="replace")


def _files_near(files: Sequence[DataFile], kind: str, ends_us: Integers, reach_us: int) -> list[DataFile]:
    return [file for file in files if file.kind == kind and _spans_any(file.first_us, file.last_us, ends_us, reach_us)]


def _spans_any(first_us: int, last_us: int, sorted_us: Integers, reach_us: int) -> bool:
    at = sorted_us.searchsorted(first_us - reach_us)
    return bool(at < len(sorted_us) and sorted_us[at] <= last_us + reach_us)


def _is_near(times_us: Integers, sorted_us: Integers, reach_us: int) -> Flags:
    return sorted_us.searchsorted(times_us - reach_us) < sorted_us.searchsorted(times_us + reach_us, side="right")
