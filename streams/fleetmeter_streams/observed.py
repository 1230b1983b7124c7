"""Keeps the ledger's calls in step with its observations.

Each group of observations has one row in `calls`, unless the call was stored as such, as by our proxy. Whatever joins
a group later replaces that row, in the commit that stores it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.kind import EventKind
from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.traffic import CALL
from fleetmeter_core.quantities import TOKEN_COUNTS
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_streams.correlate import correlate, id_shapes
from fleetmeter_streams.dropped import is_near_sums
from fleetmeter_streams.merge import merged_calls, merged_identities
from fleetmeter_streams.pairing import CLOSE_US, CORRELATING_COLUMNS, SKEW_MAX_US
from fleetmeter_streams.price import price
from fleetmeter_streams.reassign import sent_tenants
from fleetmeter_streams.restate import Rules
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.columns import MINUTE_US, Flags, Integers, flags, group_rows, integers, take_rows
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import Change, DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileStore

# A new row can take another's partner, which then finds a new one. These reach well beyond such a chain.
_REACH_US, _CLOSE_REACH_US = 2 * SKEW_MAX_US, 4 * CLOSE_US
_HOUR_US = 60 * MINUTE_US
_IDS = ("response_id", "gateway_call_id", "trace_id")
_DIRECTNESS = ("import_id", "seen_by")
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
        added = [it for it in change.added if it.kind == CALL.name and _spans_any(it.first_us, it.last_us, ends_us, 0)]
        for file in (*_files_near(snapshot, CALL, ends_us, 0), *added):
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
    if not (len(observations) or _files_near(snapshot, OBSERVATION, ends_us, _REACH_US)):
        return None
    direct = _with_columns(calls, CORRELATING_COLUMNS).filter(_is_direct(calls))
    arriving = pa.concat_tables([_with_columns(observations, _COLUMNS), _with_columns(direct, _COLUMNS)])
    files = _files_with_senders(snapshot, ends_us, _REACH_US)
    # The rows of a single sender are never grouped.
    if len(set(arriving["sender"].unique().to_pylist()).union(*files.values())) == 1:
        related = _with_columns(_NO_OBSERVATIONS, _COLUMNS)
    else:
        near = _Neighbours(snapshot.store, list(files), ends_us, _REACH_US)
        related = near.read(_COLUMNS, _related(near, arriving))
    both = pa.concat_tables([related, arriving])
    before, after = (correlate(rows.select(CORRELATING_COLUMNS)) for rows in (related, both))
    # Each arriving row was in no group before.
    changed = _is_regrouped(np.append(before, np.full(len(arriving), len(related))), after)
    changed[len(related) :] = True
    stale = np.flatnonzero(changed[: len(related)] & _is_only_observed(related, before))
    fresh = np.flatnonzero(changed & _is_only_observed(both, after))
    if not (len(stale) or len(fresh)):
        return None
    gone = merged_identities(take_rows(related, stale), before[stale]) if len(stale) else related[:0]
    made = merged_calls(take_rows(both, fresh), after[fresh])
    return Amendment(_away_from_sums(snapshot, gone), _away_from_sums(snapshot, made))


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

    reach_us = _HOUR_US // 2 + _REACH_US
    # This checks the files, so it trusts nothing that was remembered of them.
    near = [file for kind in (OBSERVATION, CALL) for file in _files_near(snapshot, kind, middle_us, reach_us)]
    rows = _Neighbours(snapshot.store, near, middle_us, reach_us).read(_COLUMNS)
    groups = correlate(rows.select(CORRELATING_COLUMNS))
    observed = np.flatnonzero(_is_only_observed(rows, groups))
    due = in_hour(merged_calls(take_rows(rows, observed), groups[observed]))
    columns = [*_CHECKED, "tenant", "original_tenant"]
    files = _files_near(snapshot, CALL, middle_us, _HOUR_US // 2)
    parts = (in_hour(snapshot.store.read(file, columns)) for file in files)
    stored = pa.concat_tables([all_kinds()[CALL.name].schema.empty_table().select(columns), *parts])
    stored = stored.filter(stored["seen_by"].is_valid())
    stored, due = _away_from_sums(snapshot, stored), _away_from_sums(snapshot, due)
    have, want = _digests(stored), _digests(due)
    stale, missing = stored.filter(~flags(pc.is_in(have, want))), due.filter(~flags(pc.is_in(want, have)))
    return Amendment(stale, missing) if len(stale) or len(missing) else None


_SCHEMA = all_kinds()[OBSERVATION.name].schema
_COLUMNS = _SCHEMA.names
_NO_OBSERVATIONS = _SCHEMA.empty_table()
_OF_DIRECT_CALLS = set(CORRELATING_COLUMNS).intersection(all_kinds()[CALL.name].schema.names)


class _Neighbours:
    """The stored observations, and after them the direct calls, that end within reach of some times.

    They are many, and few are related to a batch, so each column is read only when it is asked for.
    """

    def __init__(self, store: FileStore, files: Sequence[DataFile], ends_us: Integers, reach_us: int) -> None:
        self._store = store
        # Each part's file, row group and rows in that.
        self._places: list[tuple[DataFile, int, Integers]] = []
        times_us = [np.empty(0, np.int64)]
        for file in files:
            with store.open(file) as reader:
                for group, first_us, last_us in reader.time_spans():
                    if _spans_any(first_us, last_us, ends_us, reach_us):
                        wanted = _is_near(group_us := integers(reader.read(["ended_at"], group)[0]), ends_us, reach_us)
                        if file.kind == CALL.name:
                            wanted &= _is_direct(reader.read(_DIRECTNESS, group))
                        if wanted.any():
                            self._places.append((file, group, np.flatnonzero(wanted)))
                            times_us.append(group_us[wanted])
        self.ends_us = np.concatenate(times_us)

    def read(self, names: Sequence[str], chosen: Flags | None = None) -> pa.Table:
        """Some columns of an observation, for all rows or the chosen ones. A call has only those for correlating."""
        parts, start = [_with_columns(_NO_OBSERVATIONS, names)], 0
        for file, group, rows in self._places:
            wanted = rows if chosen is None else rows[chosen[start : start + len(rows)]]
            start += len(rows)
            if len(wanted):
                with self._store.open(file) as reader:
                    stored = [name for name in names if file.kind == OBSERVATION.name or name in _OF_DIRECT_CALLS]
                    part = reader.read(stored, group)
                parts.append(_with_columns(part if len(wanted) == len(part) else take_rows(part, wanted), names))
        return pa.concat_tables(parts)


def _files_with_senders(snapshot: Snapshot, ends_us: Integers, reach_us: int) -> dict[DataFile, frozenset[str | None]]:
    files = (file for kind in (OBSERVATION, CALL) for file in _files_near(snapshot, kind, ends_us, reach_us))
    return {file: senders for file in files if (senders := _senders_in(snapshot.store, file))}


@lru_cache(maxsize=1024)
def _senders_in(store: FileStore, file: DataFile) -> frozenset[str | None]:
    """None stands for direct calls. Each commit asks this of the last minutes' files."""
    if file.kind == CALL.name:
        return frozenset([None] if _is_direct(store.read(file, _DIRECTNESS)).any() else [])
    return frozenset(store.read(file, ["sender"])[0].unique().to_pylist())


def _away_from_sums(snapshot: Snapshot, calls: pa.Table) -> pa.Table:
    """The others stay as they are stored, since retention may have dropped some of what they were made from."""
    near = is_near_sums(snapshot, calls)
    return calls.filter(~near) if near.any() else calls


def _is_direct(calls: pa.Table) -> Flags:
    """An import can be undone, so it must not stand in for what was observed."""
    is_made = flags(calls["seen_by"].is_valid()) if "seen_by" in calls.column_names else False
    return ~(flags(calls["import_id"].is_valid()) | is_made)


def _with_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """These columns of an observation, null where the rows lack them."""
    schema, present = pa.schema(map(_SCHEMA.field, names)), set(rows.column_names)
    nulls = cache(partial(pa.nulls, len(rows)))
    return pa.table([rows[it.name] if it.name in present else nulls(it.type) for it in schema], schema=schema)


def _related(near: _Neighbours, arriving: pa.Table) -> Flags:
    """The stored rows that the arriving ones could be grouped with, and those that these could."""
    related = np.zeros(len(near.ends_us), bool)
    stored = near.read((*_IDS, "input_tokens", "output_tokens"))
    tokens, found = _token_keys(stored), arriving.select(stored.column_names)
    found_us = np.sort(integers(arriving["ended_at"]))
    unsure = _unsure_token_keys(stored.filter(_is_near(near.ends_us, found_us, 3 * _CLOSE_REACH_US)), found)
    for by_tokens in (True, False, True, False, False) if len(unsure) else (False, False):
        for name in _IDS:
            if found[name].null_count < len(found):
                related |= flags(pc.is_in(stored[name], found[name].drop_null()))
        if by_tokens:
            is_close = _is_near(near.ends_us, found_us, _CLOSE_REACH_US)
            related |= is_close & np.isin(tokens, np.intersect1d(unsure, _token_keys(found)))
        found, found_us = stored.filter(related), np.sort(near.ends_us[related])
    return related


def _unsure_token_keys(*parts: pa.Table) -> Integers:
    """The counts that rows may be paired by. Where all rows with a count have ids of one shape, the ids decide."""
    rows = pa.concat_tables(parts)
    ids, tokens = rows["response_id"], _token_keys(rows)
    keys, shapes = np.unique(tokens[group_rows(tokens, id_shapes(ids)).first_rows], return_counts=True)
    return np.union1d(keys[shapes > 1], tokens[flags(ids.is_null())])


def _token_keys(rows: pa.Table) -> Integers:
    return integers(rows["input_tokens"]) * 1_000_003 + integers(rows["output_tokens"])


def _is_regrouped(before: Integers, after: Integers) -> Flags:
    """Whether each row's group has other members than it had."""
    in_both = group_rows(before, after).of_row
    kept = np.bincount(in_both)[in_both]
    return np.asarray((kept != np.bincount(before)[before]) | (kept != np.bincount(after)[after]))


def _is_only_observed(rows: pa.Table, groups: Integers) -> Flags:
    """Whether each row's group lacks a direct call, and so needs one made."""
    return np.asarray(np.bincount(groups, flags(rows["sender"].is_null()))[groups] == 0)


def _identities(calls: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(calls["id"], calls["ended_at"].cast(pa.int64()).cast(pa.string()), "\0")


def _digests(calls: pa.Table) -> pa.ChunkedArray:
    values = (*(calls[name].cast(pa.string()) for name in _CHECKED), sent_tenants(calls))
    return pc.binary_join_element_wise(*values, "\0", null_handling="replace")


def _files_near(snapshot: Snapshot, kind: EventKind, ends_us: Integers, reach_us: int) -> list[DataFile]:
    if not len(ends_us):
        return []
    since, until = (from_microseconds(int(at_us)) for at_us in (ends_us[0] - reach_us, ends_us[-1] + reach_us + 1))
    files = snapshot.files(kind.name, since, until)
    return [file for file in files if _spans_any(file.first_us, file.last_us, ends_us, reach_us)]


def _spans_any(first_us: int, last_us: int, sorted_us: Integers, reach_us: int) -> bool:
    at = sorted_us.searchsorted(first_us - reach_us)
    return bool(at < len(sorted_us) and sorted_us[at] <= last_us + reach_us)


def _is_near(times_us: Integers, sorted_us: Integers, reach_us: int) -> Flags:
    return sorted_us.searchsorted(times_us - reach_us) < sorted_us.searchsorted(times_us + reach_us, side="right")
