"""The split of one UTC hour. Rates are fitted for each hour, so they follow a server that changes speed.

An hour's rows depend only on the calls that ran in it, and not on their order or their files.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import UNSERVED_OUTCOMES
from fleetmeter_warehouse.columns import Flags, Integers, codes, duration_microseconds, flags, group_rows, integers
from fleetmeter_warehouse.gpu.fit import Fit, fit_work
from fleetmeter_warehouse.gpu.layout import Cut, Layout
from fleetmeter_warehouse.gpu.pools import POOL_COLUMNS, pools_of, with_copies
from fleetmeter_warehouse.gpu.runs import RUN_COLUMNS, Runs, runs_of
from fleetmeter_warehouse.gpu.split import QUARTER_US, Pieces, split
from fleetmeter_warehouse.kinds import gpu_split
from fleetmeter_warehouse.rollups import HOUR_US

CALL_COLUMNS = tuple(dict.fromkeys((*gpu_split.COPIED, *RUN_COLUMNS, *POOL_COLUMNS, "locality", "status")))
_SERVER = ("node", "upstream", "model")
# Quiet hours are worked on together, since each pass has a fixed cost. Larger arrays would outgrow the CPU's cache.
_ROWS_AT_ONCE = 10_000


def split_hours(calls: pa.Table, hours_us: Sequence[int], layout: Layout) -> Iterator[pa.Table]:
    """`calls` have CALL_COLUMNS, and include all that ran in the hours that start at these times."""
    ran = flags(pc.equal(calls["locality"], "local")) & (duration_microseconds(calls) > 0)
    ran &= ~flags(pc.is_in(calls["outcome"], pa.array(UNSERVED_OUTCOMES)))
    calls = calls.combine_chunks()
    order = integers(pc.sort_indices(calls, [(name, "ascending") for name in ("sent_at", "ended_at", "node", "id")]))
    order = order[ran[order]]
    sent_us, ended_us = integers(calls["sent_at"])[order], integers(calls["ended_at"])[order]
    server = group_rows(*(calls[name] for name in _SERVER)).of_row
    # A server that spans nodes adds copies of its calls, in those hours in which it does.
    rows_max = 1 if any(claim.head for claim in layout.claims) else _ROWS_AT_ONCE
    batch: dict[int, Integers] = {}
    for hour_us in hours_us:
        if len(running := order[(sent_us < hour_us + HOUR_US) & (ended_us > hour_us)]):
            # With each server's calls side by side, the fit's sorts and searches take a third of the time.
            batch[hour_us] = running[np.argsort(codes(server[running]), kind="stable")]
        if batch and (hour_us == hours_us[-1] or sum(map(len, batch.values())) >= rows_max):
            rows = calls.take(np.concatenate(list(batch.values())))
            rows = rows.append_column("hour_us", [np.repeat(list(batch), list(map(len, batch.values())))])
            yield _split_rows(rows, layout.within(min(batch), max(batch) + HOUR_US))
            batch = {}


def _split_rows(calls: pa.Table, layout: Layout) -> pa.Table:
    """A call has a row for each `hour_us` in which it ran, and those are in order."""
    calls = with_copies(calls, layout.claims)
    node, hour_us = codes(calls["node"]), integers(calls["hour_us"])
    runs = runs_of(calls, group_rows(*(calls[name] for name in (*_SERVER, "hour_us"))).of_row)
    failed = _server_failed(calls)
    # A failed call's work counts for nothing, here as in the shares.
    fit = fit_work(runs._replace(weighable=runs.weighable & ~failed), np.flatnonzero(np.diff(hour_us, prepend=-1)))

    ended_us = integers(calls["ended_at"])
    call, cell, opens_us, closes_us = _cells(calls, node, runs.sent_us, ended_us, hour_us, layout.cuts)
    equal = np.zeros(len(call), bool)
    for since_us, until_us in layout.equal:
        equal |= (since_us <= opens_us) & (opens_us < until_us)
    done_us = np.where(equal, ended_us[call], runs.finished_us[call])
    from_us, to_us = np.maximum(runs.sent_us[call], opens_us), np.minimum(done_us, closes_us)
    pools = pools_of(calls, call, cell, opens_us, layout.claims)
    kept = np.flatnonzero((from_us < to_us) & (equal | ~failed[call]) & (pools.pool >= 0))
    if not len(kept):
        return gpu_split.SCHEMA.empty_table()
    call, from_us, to_us, opens_us = call[kept], from_us[kept], to_us[kept], opens_us[kept]

    prompt_s, decode_s = _work_in(runs, fit, call, from_us, to_us)
    work_s, weighed = prompt_s + decode_s, runs.weighable[call] & ~equal[kept]
    slot = group_rows(cell[kept], pools.pool[kept]).of_row
    shares = split(Pieces(slot, from_us - opens_us, to_us - opens_us, codes(calls["tenant"])[call], work_s, weighed))
    prompt_part = np.divide(prompt_s, work_s, out=np.zeros(len(call)), where=work_s > 0)
    counts_tokens = (to_us == done_us[kept]) & flags(calls["head"].is_null())[call]
    return pa.table(
        [
            *calls.select([*gpu_split.COPIED, "head"]).take(call).columns,
            to_us,
            shares,
            pa.array(np.minimum((shares * prompt_part).astype(np.int64), shares), mask=~weighed),
            *(pa.array(gpus[kept], from_pandas=True) for gpus in (pools.gpus, pools.assigned_gpus)),
            pa.array((integers(calls["input_tokens"]) + integers(calls["output_tokens"]))[call], mask=~counts_tokens),
            *(pa.array(rate[runs.server[call]], mask=~weighed) for rate in fit.rates),
        ],
        schema=gpu_split.SCHEMA,
    )


def _server_failed(calls: pa.Table) -> Flags:
    """It broke off its reply, was overloaded or had a fault. A request that it found wrong is the tenant's doing."""
    status = integers(calls["status"])
    return np.asarray(
        flags(pc.equal(calls["outcome"], "error")) & ((status == 200) | (status == 429) | (status >= 500))
    )


def _cells(
    calls: pa.Table, node: Integers, sent_us: Integers, ended_us: Integers, hour_us: Integers, cuts: Sequence[Cut]
) -> tuple[Integers, Integers, Integers, Integers]:
    """Cut each node's hours into cells. For each cell that a call ran in: the call, the cell, and the cell's ends."""
    # The nodes' times are laid end to end, with a gap between them.
    from_us, length_us = int(hour_us[0]), int(hour_us[-1] - hour_us[0]) + HOUR_US
    stride_us, names = length_us + HOUR_US, calls["node"].unique().to_pylist() if cuts else []
    shared = [*range(0, length_us + 1, QUARTER_US), *(cut.at_us - from_us for cut in cuts if cut.node is None)]
    own = [names.index(cut.node) * stride_us + cut.at_us - from_us for cut in cuts if cut.node in names]
    edges = np.union1d(np.add.outer(np.arange(node.max() + 1) * stride_us, shared), np.array(own, np.int64))
    start, end = (node * stride_us + times.clip(hour_us, hour_us + HOUR_US) - from_us for times in (sent_us, ended_us))
    first = np.searchsorted(edges, start, side="right") - 1
    counts = np.searchsorted(edges, end) - first
    call = np.repeat(np.arange(len(counts)), counts)
    cell = np.arange(len(call)) + (first - np.cumsum(counts) + counts)[call]
    times_us = edges % stride_us + from_us
    return call, cell, times_us[cell], times_us[cell + 1]


def _work_in(runs: Runs, fit: Fit, call: Integers, from_us: Integers, to_us: Integers) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of a call's prompt work and of its decode work that fall in each of its pieces."""

    def part_of(start_us: np.ndarray, end_us: np.ndarray) -> np.ndarray:
        start_us = np.minimum(start_us, end_us - 1)
        overlap_us = np.minimum(end_us, to_us) - np.maximum(start_us, from_us)
        return np.asarray(np.maximum(overlap_us, 0) / (end_us - start_us))

    finished_us = runs.finished_us[call]
    prompt_until_us = np.minimum(fit.prompt_until_us[call], finished_us)
    return (
        fit.prompt_s[call] * part_of(fit.prompt_from_us[call], prompt_until_us),
        fit.decode_s[call] * part_of(prompt_until_us, finished_us),
    )
