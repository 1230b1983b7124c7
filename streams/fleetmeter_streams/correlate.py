"""Tells which observations are of one call. The answer depends only on the rows, never on their order.

Rows are joined by the strongest evidence first. For most rows it is plain from whole columns what a kind of evidence
does: it joins all that share an id, or nothing. Only the others go to `pairing.py`, which would give the same answer.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_streams import pairing
from fleetmeter_streams.pairing import CLOSE_US, SKEW_MAX_US, Pairing, Rule
from fleetmeter_warehouse.columns import Flags, Integers, codes, flags, group_rows, integers

# A set of senders is a number with a bit for each. Rows of further senders are always paired one by one.
_SENDER_BITS = 62


class _Evidence(NamedTuple):
    # Only rows that agree in this column are compared. Without one, those with the same tokens and success are.
    key: str | None
    rule: Rule
    # The rows for which an equal key is enough.
    suffices: Callable[[pa.Table], Flags] | None = None


def _has_unique_id(rows: pa.Table) -> Flags:
    return integers(pc.utf8_length(rows["response_id"])) >= pairing.UNIQUE_ID_LENGTH_MIN


_EVIDENCE = (
    _Evidence("gateway_call_id", Rule(SKEW_MAX_US), lambda rows: np.ones(len(rows), bool)),
    _Evidence("response_id", Rule(SKEW_MAX_US, pairing.is_same_reply), _has_unique_id),
    _Evidence("trace_id", Rule(SKEW_MAX_US, pairing.is_parent)),
    _Evidence("trace_id", Rule(SKEW_MAX_US, pairing.fits_trace)),
    _Evidence(None, Rule(CLOSE_US, pairing.is_nested, is_weak=True)),
)


def correlate(table: pa.Table) -> Integers:
    """For each row, the number of a row of its call, which is the same for all of that call's rows."""
    if len(table["sender"].unique()) <= 1:
        return np.arange(len(table))
    ranks = pa.table([table["ended_at"], table["sender"].fill_null(""), table["id"]], names=list("abc"))
    order = integers(pc.sort_indices(ranks, [(name, "ascending") for name in ranks.column_names]))
    calls = _Calls(table.take(order))
    calls.join_parts()
    for evidence in _EVIDENCE:
        calls.join_by(evidence)
    call_of_row = np.empty_like(order)
    call_of_row[order] = order[calls.finished()]
    return call_of_row


def id_shapes(ids: pa.ChunkedArray) -> Integers:
    """Replies' ids with the same number here are of different calls, unless they are equal."""
    prefixes = pc.struct_field(pc.extract_regex(ids, pairing.ID_PREFIX.pattern), 0)
    return group_rows(prefixes, pc.utf8_length(ids)).of_row


class _Runs:
    """Rows with one key, split wherever the time between two is too long for any pair to span it."""

    def __init__(self, rows: Integers, keys: Integers, ends_us: Integers, within_us: int) -> None:
        order = np.argsort(keys, kind="stable")
        self.rows, self.keys = rows[order], keys[order]
        begins = np.append(True, (np.diff(self.keys) != 0) | (np.diff(ends_us[self.rows]) > within_us))
        self._starts, self._of_row = np.flatnonzero(begins), begins.cumsum() - 1

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """For each of `rows`, what the operation makes of its run's values."""
        return np.asarray(operation.reduceat(values[self.rows], self._starts)[self._of_row])

    def spread(self, values: Integers) -> Integers:
        return np.asarray(self.reduce(np.maximum, values) - self.reduce(np.minimum, values))

    def holds_all_of(self, groups: Integers) -> Flags:
        """For each row of the table, whether its whole group is in its run."""
        run = np.full(len(groups), -1)
        run[self.rows] = self._of_row
        return _agree(run, groups)


class _Calls:
    """Rows in order of time, and which of them have been joined so far."""

    def __init__(self, rows: pa.Table) -> None:
        self._rows = rows
        self._ends_us, self._senders = integers(rows["ended_at"]), codes(rows["sender"])
        self._sender_bits = (self._senders < _SENDER_BITS) << np.minimum(self._senders, _SENDER_BITS)
        self._is_servers = flags(pc.equal(rows["vantage"], "server"))
        self._call = np.arange(len(rows))

    def join_parts(self) -> None:
        """A server has a span for each prompt of a request."""
        ids = self._rows["response_id"]
        spans = np.flatnonzero(self._is_servers & flags(ids.is_valid()))
        requests = group_rows(self._senders[spans], ids.take(spans))
        firsts = spans[requests.first_rows[requests.of_row]]
        self._call[spans] = np.where(self._ends_us[spans] - self._ends_us[firsts] <= SKEW_MAX_US, firsts, spans)

    def join_by(self, evidence: _Evidence) -> None:
        if not (runs := self._runs_of(evidence)):
            return
        if (doubtful := self._settle(runs, evidence)).any():
            involved = np.flatnonzero(np.isin(self._call, self._call[runs.rows[doubtful]]))
            pairs = Pairing(self._rows.take(involved), self._call[involved].tolist())
            for rivals in _split_by(runs.keys[doubtful], involved.searchsorted(runs.rows[doubtful])):
                pairs.join_among(rivals, evidence.rule)
            self._call[involved] = involved[pairs.first_members()]

    def finished(self) -> Integers:
        """Where only servers saw a request, nobody has its whole counts, so each part is a call."""
        has_other_view = np.bincount(self._call, ~self._is_servers)[self._call] > 0
        return np.where(has_other_view, self._call, np.arange(len(self._call)))

    def _runs_of(self, evidence: _Evidence) -> _Runs | None:
        rows = self._rows
        if evidence.key is None:
            keyed = np.arange(len(rows))
            keys = [integers(rows["input_tokens"]), integers(rows["output_tokens"]), pc.equal(rows["outcome"], "ok")]
        else:
            keyed, keys = np.flatnonzero(flags(rows[evidence.key].is_valid())), [rows[evidence.key].drop_null()]
        return _Runs(keyed, group_rows(*keys).of_row, self._ends_us, evidence.rule.within_us) if len(keyed) else None

    def _settle(self, runs: _Runs, evidence: _Evidence) -> Flags:
        """Join the runs that are plainly one call, and say which rows are in runs that need pairing."""
        seen_by = np.zeros(len(self._call), np.int64)
        np.bitwise_or.at(seen_by, self._call, self._sender_bits)
        # A sender sees a call once, so calls that share a sender are never joined.
        doubtful = (runs.spread(self._call) > 0) & (runs.reduce(np.bitwise_and, seen_by[self._call]) == 0)
        if evidence.rule.is_weak and doubtful.any():
            doubtful &= ~self._ids_tell_apart(runs)
        if evidence.suffices and doubtful.any():
            is_plain = evidence.suffices(self._rows) & ~flags(self._rows["cache_hit"]) & runs.holds_all_of(self._call)
            senders = np.bitwise_count(runs.reduce(np.bitwise_or, self._sender_bits))
            is_one = runs.reduce(np.logical_and, is_plain) & (senders == runs.reduce(np.add, np.ones_like(self._call)))
            is_one &= runs.spread(self._ends_us) <= evidence.rule.within_us
            self._call[runs.rows[is_one]] = runs.reduce(np.minimum, self._call)[is_one]
            doubtful &= ~is_one
        return np.asarray(doubtful)

    def _ids_tell_apart(self, runs: _Runs) -> Flags:
        ids = self._rows["response_id"]
        is_of_one_call = flags(ids.is_valid()) & _agree(self._call, codes(ids))
        return runs.reduce(np.logical_and, is_of_one_call) & (runs.spread(id_shapes(ids)) == 0)


def _agree(values: Integers, groups: Integers) -> Flags:
    """For each row, whether all rows of its group have one value. Groups are numbered below the count of rows."""
    one_of = np.empty_like(values)
    one_of[groups] = values
    return np.bincount(groups, values != one_of[groups])[groups] == 0


def _split_by(sorted_keys: Integers, values: Integers) -> Iterator[list[int]]:
    return (part.tolist() for part in np.split(values, np.flatnonzero(np.diff(sorted_keys)) + 1))
