"""Splits the busy time of a set of GPUs among the calls that ran on them, in whole picoseconds.

Each instant is first split equally. That stands for the calls that give nothing to weigh them by. The others then
divide what they got by the work that each caused, within each unbroken stretch of busy time.
"""

from typing import NamedTuple

import numpy as np

from fleetmeter_warehouse.columns import MINUTE_US, Flags, Integers, group_rows, group_sums

QUARTER_US = 15 * MINUTE_US
PICOSECONDS_PER_US = 1_000_000


class Pieces(NamedTuple):
    """The parts of calls that lie within one slot: a set of GPUs for at most a quarter hour."""

    # Numbered from 0. The times are counted from the slot's start.
    slot: Integers
    from_us: Integers
    to_us: Integers
    tenant: Integers
    # The seconds of work that the call caused in this piece, where `weighed`.
    work_s: np.ndarray
    weighed: Flags


def split(pieces: Pieces) -> Integers:
    """Each piece's picoseconds. A tenant, and within it a call, keeps at least the time that it was alone."""
    count = len(pieces.slot)
    # One microsecond apart, so that no stretch runs on into the next slot.
    offset_us = pieces.slot * (QUARTER_US + 1)
    edges = np.concatenate([offset_us + pieces.to_us, offset_us + pieces.from_us])
    # Ends come first, so a call that starts just as the last one ends begins a new stretch.
    order = np.argsort(edges, kind="stable")
    sign, tenant = np.where(order < count, -1, 1), np.tile(pieces.tenant, 2)[order]
    running = np.cumsum(sign)
    gaps_ps = np.diff(edges[order]) * (running[:-1] > 0) * PICOSECONDS_PER_US
    each_ps = gaps_ps // np.maximum(running[:-1], 1)

    def earned(gains: Integers) -> Integers:
        # This sum may wrap around, which leaves the differences right.
        totals = np.zeros(2 * count, np.int64)
        totals[order[1:]] = np.cumsum(gains)
        return totals[:count] - totals[count:]

    shares = earned(each_ps)
    if not (weighed := np.flatnonzero(pieces.weighed)).size:
        return shares
    # The running calls are all one tenant's exactly when the tenants' numbers have no variance.
    one_tenant = running * np.cumsum(sign * tenant**2) == np.cumsum(sign * tenant) ** 2
    stretch_of_edge = np.cumsum(running == 0) - (running == 0)
    stretch = np.empty(2 * count, np.int64)
    stretch[order] = stretch_of_edge
    stretch = stretch[count:]
    stretches = int(stretch_of_edge[-1]) + 1
    busy_ps = group_sums(stretch_of_edge[:-1], gaps_ps, stretches)
    to_divide = busy_ps - group_sums(stretch, shares * ~pieces.weighed, stretches)

    tenant_alone, call_alone = (
        earned(each_ps * one_tenant[:-1])[weighed],
        earned(gaps_ps * (running[:-1] == 1))[weighed],
    )
    length_ps = ((pieces.to_us - pieces.from_us) * float(PICOSECONDS_PER_US))[weighed]
    work_s, stretch = pieces.work_s[weighed], stretch[weighed]
    # An account is one tenant in one stretch.
    account, firsts = group_rows(stretch, pieces.tenant[weighed])
    account_ps = _divide(
        to_divide,
        stretch[firsts],
        group_sums(account, tenant_alone, len(firsts)),
        np.bincount(account, work_s),
        np.minimum(np.bincount(account, length_ps), busy_ps[stretch[firsts]]),
    )
    shares[weighed] = _divide(account_ps, account, call_alone, work_s, length_ps)
    return shares


def _divide(totals: Integers, group: Integers, least: Integers, work: np.ndarray, most: np.ndarray) -> Integers:
    """Divide each group's total among its members by their work, as far as their bounds allow. The parts add up."""

    def share_of_group(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(group, values)
        sums = np.maximum(sums, 1e-30)
        shares: np.ndarray = values / sums[group]
        return shares

    spare = totals - group_sums(group, least, len(totals))
    room = np.maximum(most - least, 0)
    wanted = np.clip(totals[group] * share_of_group(work) - least, 0, room)
    given = np.minimum(wanted, spare[group] * share_of_group(wanted))
    # What a member could not take, since it did not run for that long, goes to those that did.
    left = spare - np.bincount(group, given, len(spare))
    left = np.maximum(left, 0)
    given += left[group] * share_of_group(room - given)
    parts: Integers = least + given.astype(np.int64)
    # Rounding leaves a few picoseconds over or short, which go to the largest part.
    largest = np.zeros(len(totals), np.int64)
    np.maximum.at(largest, group, parts)
    takers = np.flatnonzero(parts == largest[group])
    groups, firsts = np.unique(group[takers], return_index=True)
    parts[takers[firsts]] += (totals - group_sums(group, parts, len(totals)))[groups]
    return parts
