"""Makes one call of its observations. What ran is taken from nearest the model, and whose it is from the gateway."""

from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import CALL, UNNAMED_MODEL
from fleetmeter_core.tags import TAGS_MAX
from fleetmeter_warehouse.columns import Flags, Integers, differ, duration_microseconds, flags, integers, take_rows
from fleetmeter_warehouse.schema import TAGS, detail_columns, sent_columns

# Each rank of a row is below this.
_RANKS = 8


def merged_calls(observations: pa.Table, groups: Integers) -> pa.Table:
    """A call for each number in `groups`, with the columns that it would be sent with, and `seen_by`."""
    seen = _Members(observations, groups)
    rows, depth, inner = seen.rows, seen.depth, seen.inner
    lead, place = seen.first(inner), seen.first(depth)
    is_placed_alike = seen.same("locality", place)
    counted = seen.first(~(seen.has("input_tokens") | seen.has("output_tokens") | flags(rows["cache_hit"])), inner)
    has_cache = (seen.has("cached_tokens") | seen.has("cache_write_tokens")) & seen.same("input_tokens", counted)
    assumed = flags(rows["tenant_assumed"])
    who = np.where(assumed, 5 - depth, seen.rank("vantage", "gateway", "client", "server"))
    payer = seen.first(who)
    # What came with one tenant's key must not label another's call.
    may_label = ~seen.has("key_id") | seen.same("tenant", payer)
    sources = {
        ("tenant",): payer,
        ("ended_at", "sent_at", "outcome"): lead,
        ("provider", "locality"): place,
        ("node",): seen.first(~is_placed_alike, seen.rank("node_source", "settings", "sender", "default"), depth),
        ("model", "served_model"): seen.first(flags(pc.equal(rows["model"], UNNAMED_MODEL)), depth),
        ("input_tokens", "output_tokens", "tokens_estimated"): counted,
        ("cached_tokens", "cache_write_tokens"): seen.only(has_cache, inner),
        ("reasoning_tokens",): seen.only(seen.has("reasoning_tokens") & seen.same("output_tokens", counted), inner),
        ("status",): seen.only(seen.has("status") & seen.same("outcome", lead), inner),
        ("reported_cost", "reported_currency"): seen.only(seen.has("reported_cost") & is_placed_alike, inner),
        tuple(column.name for column in detail_columns(CALL)): seen.first(~seen.has("source"), inner),
        **{(name,): seen.only(seen.has(name) & is_placed_alike, inner) for name in ("upstream", "quantities")},
        **{(name,): seen.only(seen.has(name) & may_label, who) for name in ("user", "job", "key_id")},
    }
    source_of = {name: source for names, source in sources.items() for name in names}
    calls = {"id": seen.call_ids(lead), "tags": seen.tags(may_label, who)}
    nulls = cache(partial(pa.nulls, len(lead)))
    for column in sent_columns(CALL):
        if column.name not in seen.filled:
            calls[column.name] = nulls(column.type)
        elif column.name not in calls:
            source = source_of[column.name] if column.name in source_of else seen.first(~seen.has(column.name), inner)
            calls[column.name] = rows[column.name].take(source)
    return pa.table(calls | {"seen_by": seen.senders()})


def merged_identities(observations: pa.Table, groups: Integers) -> pa.Table:
    """Only the id and the end of each of those calls."""
    seen = _Members(observations.select(["sender", "id", "vantage", "trace_id", "sent_at", "ended_at"]), groups)
    lead = seen.first(seen.inner)
    return pa.table({"id": seen.call_ids(lead), "ended_at": seen.rows["ended_at"].take(lead)})


class _Members:
    """The rows of all the groups, each group's together and in a fixed order."""

    def __init__(self, rows: pa.Table, groups: Integers) -> None:
        # A gateway's log says more than its span, and of two nested spans the shorter is nearer the model.
        keys = [groups, rows["trace_id"].is_valid(), duration_microseconds(rows), rows["sender"], rows["id"]]
        ties = pa.table(keys, names=list("abcde"))
        order = integers(pc.sort_indices(ties, [(name, "ascending") for name in ties.column_names]))
        self.rows = take_rows(rows, order)
        self.filled = {
            name for name, it in zip(rows.column_names, rows.columns, strict=True) if it.null_count < len(it)
        }
        begins = np.diff(groups[order], prepend=-1) != 0
        self.group, self._starts = begins.cumsum() - 1, np.flatnonzero(begins)
        self.depth = self.rank("vantage", "server", "gateway", "client")
        # Several spans of a server are each a part of the request, and another sender has the whole.
        is_part = (self.depth == 0) & (np.bincount(self.group, self.depth == 0)[self.group] > 1)
        self.inner = np.where(is_part, 3, self.depth)

    def call_ids(self, lead: Integers) -> pa.ChunkedArray:
        """An id is unique only for its sender."""
        return pc.binary_join_element_wise(self.rows["sender"].take(lead), self.rows["id"].take(lead), ":")

    def has(self, name: str) -> Flags:
        return flags(self.rows[name].is_valid()) if name in self.filled else np.zeros(len(self.group), bool)

    def rank(self, name: str, *values: str) -> Integers:
        return integers(pc.index_in(self.rows[name], pa.array(values)))

    def same(self, name: str, chosen: Integers) -> Flags:
        """Whether each row has the value of its group's chosen row."""
        return ~differ(self.rows[name], self.rows[name].take(chosen[self.group]))

    def first(self, *ranks: Integers | Flags) -> Integers:
        """Each group's row with the lowest ranks."""
        count, combined = len(self.group), np.zeros_like(self.group)
        for rank in ranks:
            combined = combined * _RANKS + rank
        return np.minimum.reduceat(combined * count + np.arange(count), self._starts) % count

    def only(self, allowed: Flags, rank: Integers) -> pa.Array:
        """Each group's best allowed row, or null."""
        rows = self.first(~allowed, rank)
        return pa.array(rows, mask=~allowed[rows])

    def senders(self) -> pa.Array:
        offsets = np.append(self._starts, len(self.rows)).astype(np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(offsets, self.rows["sender"].combine_chunks()), ", ")

    def tags(self, allowed: Flags, rank: Integers) -> pa.Array | pa.ChunkedArray:
        """All senders' tags. Of two values for a name, the better sender's holds."""
        has_tags = self.has("tags") & allowed
        if np.bincount(self.group, has_tags).max(initial=0) <= 1:
            return self.rows["tags"].take(self.only(has_tags, rank))
        merged: list[dict[str, str]] = [{} for _ in self._starts]
        rows = np.lexsort((rank, self.group))
        in_order = self.rows["tags"].take(pa.array(rows, mask=~has_tags[rows])).to_pylist()
        for group, tags in zip(self.group.tolist(), in_order, strict=True):
            for name, value in tags or ():
                if len(merged[group]) < TAGS_MAX:
                    merged[group].setdefault(name, value)
        return pa.array([sorted(tags.items()) or None for tags in merged], TAGS)
