"""Tells which observations are of one call. The answer depends only on the rows, never on their order.

Rows are paired by the strongest evidence first, and among equals by the nearest ends. A sender sees a call once, so two
rows of one sender are two calls. That keeps a cache's hit apart from its original, although both have one reply's id.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import msgspec
import pyarrow as pa

from fleetmeter_core.events.traffic import UNNAMED_MODEL
from fleetmeter_core.quantities import undated
from fleetmeter_warehouse.columns import duration_microseconds, integers

# How far apart two senders may put a call's end if it has an id, and if it has none.
SKEW_MAX_US = 5 * 60_000_000
CLOSE_US = 1_000_000
# A gateway takes its last time a moment after its client has had the reply.
_DURATION_SLACK_US = 100_000
# Each row tries this many of the nearest at a time, so that a burst of equal calls is not compared all with all.
_NEAREST = 8

_TEXTS = ("sender", "vantage", "id", "response_id", "gateway_call_id", "trace_id", "parent_span_id", "upstream")
_MODELS = ("model", "requested_model", "served_model")
_FACTS = ("input_tokens", "output_tokens", "outcome", "cache_hit")
CORRELATING_COLUMNS = (*_TEXTS, *_MODELS, *_FACTS, "sent_at", "ended_at")
# From the model outwards. A call that was stored as such, as by our proxy, has no sender and no vantage.
_DEPTHS = {"server": 0, None: 1, "gateway": 2, "client": 3}
_UNIQUE_ID_LENGTH_MIN = 14
ID_PREFIX = re.compile(r"^(?P<prefix>[a-z]*[-_]|)")


class _Row(msgspec.Struct, gc=False):
    sender: str | None
    vantage: str | None
    id: str
    response_id: str | None
    gateway_call_id: str | None
    trace_id: str | None
    parent_span_id: str | None
    upstream: str | None
    model: str
    requested_model: str | None
    served_model: str | None
    input_tokens: int | None
    output_tokens: int | None
    outcome: str
    cache_hit: bool | None
    duration_us: int
    end_us: int
    number: int

    @property
    def tokens(self) -> tuple[int, int] | None:
        return (self.input_tokens or 0, self.output_tokens or 0) if self.input_tokens or self.output_tokens else None


class _Evidence(NamedTuple):
    # Only rows with the same key are compared. None is no key.
    key: Callable[[_Row], Hashable]
    within_us: int
    holds: Callable[[_Row, _Row], bool] = lambda one, other: True
    # Whether a different id of the reply, anywhere in the two groups, outweighs it.
    is_weak: bool = False


def correlate(table: pa.Table) -> list[tuple[int, ...]]:
    """For each call, the numbers of its rows."""
    columns = [table[name].to_pylist() for name in (*_TEXTS, *_MODELS, *_FACTS)]
    columns += [duration_microseconds(table).tolist(), integers(table["ended_at"]).tolist(), range(len(table))]
    rows = sorted(map(_Row, *columns, strict=True), key=lambda row: (row.end_us, row.sender or "", row.id))
    if len({row.sender for row in rows}) == 1:
        return [(row.number,) for row in rows]
    groups = _Calls(rows)
    groups.join_parts()
    for evidence in _EVIDENCE:
        groups.join_by(evidence)
    return list(groups.numbers())


class _Calls:
    def __init__(self, rows: list[_Row]) -> None:
        self._rows = rows
        self._place = {row.number: place for place, row in enumerate(rows)}
        self._of = {row.number: [row] for row in rows}

    def join_parts(self) -> None:
        """A server has a span for each prompt of a request."""
        latest: dict[tuple[str | None, str], _Row] = {}
        for row in self._rows:
            if row.vantage == "server" and row.response_id:
                first = latest.setdefault((row.sender, row.response_id), row)
                if first is not row and row.end_us - first.end_us <= SKEW_MAX_US:
                    self._join(first, row)

    def join_by(self, evidence: _Evidence) -> None:
        buckets: dict[Hashable, dict[str, list[_Row]]] = {}
        for row in self._rows:
            if (key := evidence.key(row)) is not None:
                buckets.setdefault(key, {}).setdefault(row.sender or "", []).append(row)
        for by_sender in buckets.values():
            while len(by_sender) > 1 and not self._is_one_call(by_sender) and self._join_nearest(by_sender, evidence):
                pass

    def _is_one_call(self, by_sender: dict[str, list[_Row]]) -> bool:
        return len({id(self._of[row.number]) for rows in by_sender.values() for row in rows}) == 1

    def numbers(self) -> Iterator[tuple[int, ...]]:
        for row in self._rows:
            group = self._of[row.number]
            if all(member.vantage == "server" for member in group):
                # Nobody has the whole request's counts, so each part is a call.
                yield (row.number,)
            elif group[0] is row:
                yield tuple(sorted(member.number for member in group))

    def _join_nearest(self, by_sender: dict[str, list[_Row]], evidence: _Evidence) -> bool:
        pairs = []
        for one, other in combinations(sorted(by_sender), 2):
            lefts, rights = self._unseen_by(other, by_sender[one]), self._unseen_by(one, by_sender[other])
            for left, right in _near_pairs(lefts, rights, evidence.within_us):
                if evidence.holds(left, right):
                    pairs.append((abs(left.end_us - right.end_us), self._place[left.number], self._place[right.number]))
        joined = False
        for _, left_place, right_place in sorted(pairs):
            left, right = self._rows[left_place], self._rows[right_place]
            ours, theirs = self._of[left.number], self._of[right.number]
            if not any(_are_two_calls(a, b, by_ids=evidence.is_weak) for a in ours for b in theirs):
                self._join(left, right)
                joined = True
        return joined

    def _unseen_by(self, sender: str, rows: list[_Row]) -> list[_Row]:
        return [row for row in rows if sender not in [member.sender or "" for member in self._of[row.number]]]

    def _join(self, one: _Row, other: _Row) -> None:
        group, joining = self._of[one.number], self._of[other.number]
        group += joining
        for row in joining:
            self._of[row.number] = group


def _near_pairs(lefts: Sequence[_Row], rights: Sequence[_Row], within_us: int) -> Iterator[tuple[_Row, _Row]]:
    ends_us = [row.end_us for row in rights]
    for left in lefts:
        at = bisect_left(ends_us, left.end_us)
        for right in rights[max(at - _NEAREST, 0) : at + _NEAREST]:
            if abs(left.end_us - right.end_us) <= within_us:
                yield left, right


def _are_two_calls(one: _Row, other: _Row, *, by_ids: bool) -> bool:
    if one.sender == other.sender or (by_ids and _ids_differ(one, other)):
        return True
    inner, outer = _inner_first(one, other)
    # What a gateway answered from its cache went no further.
    return bool(outer.cache_hit and not inner.cache_hit and inner.vantage != outer.vantage)


def _inner_first(one: _Row, other: _Row) -> tuple[_Row, _Row]:
    return (one, other) if _DEPTHS[one.vantage] <= _DEPTHS[other.vantage] else (other, one)


def _ids_differ(one: _Row, other: _Row) -> bool:
    """Only ids of one shape compare: a gateway may make chatcmpl-... of msg_..., or a long id of a short one."""
    ours, theirs = one.response_id, other.response_id
    if not ours or not theirs or ours == theirs:
        return False
    return ID_PREFIX.findall(ours) == ID_PREFIX.findall(theirs) and abs(len(ours) - len(theirs)) <= 2


def _is_same_reply(one: _Row, other: _Row) -> bool:
    """For two rows with one id of a reply. Ollama numbers its replies from 0 to 999, so a short id proves little."""
    return len(one.response_id or "") >= _UNIQUE_ID_LENGTH_MIN or one.tokens in (other.tokens, None) or not other.tokens


def _models_agree(one: _Row, other: _Row) -> bool:
    ours, theirs = (
        {undated(name).lower() for name in (row.model, row.requested_model, row.served_model) if name}
        for row in (one, other)
    )
    return UNNAMED_MODEL in ours or UNNAMED_MODEL in theirs or not ours.isdisjoint(theirs)


def _is_parent(one: _Row, other: _Row) -> bool:
    return one.id == other.parent_span_id or other.id == one.parent_span_id


def _fits_trace(one: _Row, other: _Row) -> bool:
    """For two rows of one trace, which may hold any number of calls."""
    is_close, has_same_tokens = abs(one.end_us - other.end_us) <= CLOSE_US, one.tokens == other.tokens
    if one.vantage == other.vantage:
        return is_close and has_same_tokens and _models_agree(one, other) and not _ids_differ(one, other)
    if one.tokens and other.tokens:
        return has_same_tokens and (is_close or not _ids_differ(one, other))
    return is_close and _models_agree(one, other) and not _ids_differ(one, other)


def _is_nested(one: _Row, other: _Row) -> bool:
    """For two rows that share no id, and have the same tokens at the same moment."""
    inner, outer = _inner_first(one, other)
    # Two senders that call the same address stand side by side, not one behind the other.
    is_behind = inner.vantage != outer.vantage and (inner.upstream is None or inner.upstream != outer.upstream)
    return is_behind and inner.duration_us <= outer.duration_us + _DURATION_SLACK_US and _models_agree(one, other)


_EVIDENCE = (
    _Evidence(lambda row: row.gateway_call_id, SKEW_MAX_US),
    _Evidence(lambda row: row.response_id, SKEW_MAX_US, _is_same_reply),
    _Evidence(lambda row: row.trace_id, SKEW_MAX_US, _is_parent),
    _Evidence(lambda row: row.trace_id, SKEW_MAX_US, _fits_trace),
    _Evidence(lambda row: (row.tokens, row.outcome == "ok"), CLOSE_US, _is_nested, is_weak=True),
)
