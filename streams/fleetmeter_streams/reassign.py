"""The rule of `fleetmeter_core.reassignments`, over a table of calls."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.reassignments import Reassignment
from fleetmeter_core.reassignments import SELECTORS
from fleetmeter_warehouse.columns import differ

REASSIGNING_COLUMNS = ("tenant", "original_tenant", *SELECTORS, "ended_at")


def tenants_after(moves: Sequence[Reassignment], tenants: pa.ChunkedArray, calls: pa.Table) -> pa.ChunkedArray:
    for move in moves:
        matches = pc.equal(tenants, move.tenant)
        if not pc.any(matches).as_py():
            continue
        tests = [pc.equal(calls[name], value) for name in SELECTORS if (value := getattr(move, name))]
        tests += [pc.greater_equal(calls["ended_at"], move.since)] if move.since else []
        tests += [pc.less(calls["ended_at"], move.until)] if move.until else []
        for test in tests:
            matches = pc.and_(matches, test.fill_null(False))
        tenants = pc.if_else(matches, move.to, tenants)
    return tenants


def tenants_restated(calls: pa.Table, before: Sequence[Reassignment], after: Sequence[Reassignment]) -> pa.ChunkedArray:
    """Those of stored calls, once the reassignments that stand are `after`.

    A call whose user has been erased matches less than it did. It must stay where it was moved to, so a call goes back
    to its original tenant only if the change bears on it.
    """
    kept = [move for move in before if move in after]
    tenants = calls["tenant"]
    if list(after[: len(kept)]) != kept:
        # One arrived out of its order.
        kept = list(after)
    if kept != list(before):
        originals = sent_tenants(calls)
        was, now = (tenants_after(moves, originals, calls) for moves in (before, kept))
        tenants = pc.if_else(differ(was, now), now, tenants)
    return tenants_after(after[len(kept) :], tenants, calls)


def sent_tenants(calls: pa.Table) -> pa.ChunkedArray:
    """The tenant that each call came with."""
    if "original_tenant" not in calls.column_names:
        return calls["tenant"]
    return pc.coalesce(calls["original_tenant"], calls["tenant"])


def with_tenants(calls: pa.Table, tenants: pa.ChunkedArray) -> pa.Table:
    """The calls under these tenants, each with its original one if that is another."""
    sent = sent_tenants(calls)
    originals = pc.if_else(pc.equal(sent, tenants), pa.scalar(None, pa.string()), sent)
    others = [name for name in calls.column_names if name not in ("tenant", "original_tenant")]
    return calls.select(others).append_column("tenant", tenants).append_column("original_tenant", originals)
