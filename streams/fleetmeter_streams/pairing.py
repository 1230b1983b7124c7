"""The rules by which two observations are of one call, and the pairing of rows that they leave a choice among.

Among equal evidence, the nearest ends are paired first. A sender sees a call once, so two rows of one sender are two
calls. That keeps a cache's hit apart from its original, although both have one reply's id.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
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
UNIQUE_ID_LENGTH_MIN = 14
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


class Rule(NamedTuple):
    within_us: int
    holds: Callable[[_Row, _Row], bool] = lambda one, other: True
    # Whether a different id of the reply, anywhere in the two groups, outweighs it.
    is_weak: bool = False


class Pairing:
    """Rows in order of time. Those with the same number in `calls` have been joined already."""

    def __init__(self, table: pa.Table, calls: Sequence[int]) -> None:
        columns = [table[name].to_pylist() for name in (*_TEXTS, *_MODELS, *_FACTS)]
        columns += [duration_microseconds(table).tolist(), integers(table["ended_at"]).tolist(), range(len(table))]
        self._rows = list(map(_Row, *columns, strict=True))
        groups: dict[int, list[_Row]] = {}
        for call, row in zip(calls, self._rows, strict=True):
            groups.setdefault(call, []).append(row)
        self._of = [groups[call] for call in calls]

    def first_members(self) -> list[int]:
        return [group[0].number for group in self._of]

    def join_among(self, numbers: Sequence[int], rule: Rule) -> None:
        by_sender: dict[str, list[_Row]] = {}
        for row in map(self._rows.__getitem__, numbers):
            by_sender.setdefault(row.sender or "", []).append(row)
        while self._join_nearest(by_sender, rule):
            pass

    def _join_nearest(self, by_sender: dict[str, list[_Row]], rule: Rule) -> bool:
        pairs = []
        for one, other in combinations(sorted(by_sender), 2):
            lefts, rights = self._unseen_by(other, by_sender[one]), self._unseen_by(one, by_sender[other])
            for left, right in _near_pairs(lefts, rights, rule.within_us):
                if rule.holds(left, right):
                    pairs.append((abs(left.end_us - right.end_us), left.number, right.number))
        joined = False
        for _, left_number, right_number in sorted(pairs):
            ours, theirs = self._of[left_number], self._of[right_number]
            if not any(_are_two_calls(a, b, by_ids=rule.is_weak) for a in ours for b in theirs):
                ours += theirs
                for row in theirs:
                    self._of[row.number] = ours
                joined = True
        return joined

    def _unseen_by(self, sender: str, rows: list[_Row]) -> list[_Row]:
        return [row for row in rows if sender not in [member.sender or "" for member in self._of[row.number]]]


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


def is_same_reply(one: _Row, other: _Row) -> bool:
    """For two rows with one id of a reply. Ollama numbers its replies from 0 to 999, so a short id proves little."""
    return len(one.response_id or "") >= UNIQUE_ID_LENGTH_MIN or one.tokens in (other.tokens, None) or not other.tokens


def _models_agree(one: _Row, other: _Row) -> bool:
    ours, theirs = (
        {undated(name).lower() for name in (row.model, row.requested_model, row.served_model) if name}
        for row in (one, other)
    )
    return UNNAMED_MODEL in ours or UNNAMED_MODEL in theirs or not ours.isdisjoint(theirs)


def is_parent(one: _Row, other: _Row) -> bool:
    return one.id == other.parent_span_id or other.id == one.parent_span_id


def fits_trace(one: _Row, other: _Row) -> bool:
    """For two rows of one trace, which may hold any number of calls."""
    is_close, has_same_tokens = abs(one.end_us - other.end_us) <= CLOSE_US, one.tokens == other.tokens
    if one.vantage == other.vantage:
        return is_close and has_same_tokens and _models_agree(one, other) and not _ids_differ(one, other)
    if one.tokens and other.tokens:
        return has_same_tokens and (is_close or not _ids_differ(one, other))
    return is_close and _models_agree(one, other) and not _ids_differ(one, other)


def is_nested(one: _Row, other: _Row) -> bool:
    """For two rows that share no id, and have the same tokens at the same moment."""
    inner, outer = _inner_first(one, other)
    # Two senders that call the same address stand side by side, not one behind the other.
    is_behind = inner.vantage != outer.vantage and (inner.upstream is None or inner.upstream != outer.upstream)
    return is_behind and inner.duration_us <= outer.duration_us + _DURATION_SLACK_US and _models_agree(one, other)
