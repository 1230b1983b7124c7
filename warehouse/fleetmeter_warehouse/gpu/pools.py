"""Which of a node's GPUs each call ran on: a set that its server has to itself, or the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_warehouse.columns import Integers, flags, group_rows
from fleetmeter_warehouse.gpu.layout import Claim

POOL_COLUMNS = ("node", "upstream", "model", "server_gpus", "assigned_gpus")


class Pools(NamedTuple):
    """An entry for each piece of a call."""

    # Pieces of one cell with the same number share their GPUs. Those that have no GPUs here are -1.
    pool: Integers
    # NaN for the rest of the node.
    gpus: np.ndarray
    # All that is not the rest. NaN if nothing is.
    assigned_gpus: np.ndarray


def with_copies(calls: pa.Table, claims: Sequence[Claim]) -> pa.Table:
    """A server that spans nodes runs each call on all of them. A copy has the call's own node in `head`."""
    parts = [calls.append_column("head", pa.nulls(len(calls), pa.string()))]
    for node, head in dict.fromkeys((claim.node, claim.head) for claim in claims if claim.head):
        ours = [claim for claim in claims if (claim.node, claim.head) == (node, head)]
        named = np.zeros(len(calls), bool)
        for field in ("model", "upstream"):
            names = pa.array([name for claim in ours if (name := getattr(claim, field))], pa.string())
            named |= flags(pc.is_in(calls[field], names))
        copies = calls.filter(named & flags(pc.equal(calls["node"], head)))
        copies = copies.append_column("head", copies["node"])
        parts.append(copies.set_column(calls.column_names.index("node"), "node", pa.repeat(node, len(copies))))
    return pa.concat_tables(parts)


def pools_of(calls: pa.Table, call: Integers, cell: Integers, at_us: Integers, claims: Sequence[Claim]) -> Pools:
    """A cell is a stretch of one node's time in which no claim starts or ends. `at_us` is when each piece starts."""
    if not claims and calls["assigned_gpus"].null_count == calls["server_gpus"].null_count == len(calls):
        return Pools(np.zeros(len(call), np.int64), *[np.full(len(call), np.nan)] * 2)
    names = [*POOL_COLUMNS, "head"]
    group, firsts = group_rows(cell, group_rows(*(calls[name] for name in names)).of_row[call])
    servers = calls.select(names).take(call[firsts]).to_pylist()
    by_cell: dict[int, list[int]] = defaultdict(list)
    for number, of_cell in enumerate(cell[firsts].tolist()):
        by_cell[of_cell].append(number)
    by_node: dict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        by_node[claim.node].append(claim)
    found = np.empty((len(firsts), 3))
    for numbers in by_cell.values():
        now_us, of_node = at_us[firsts[numbers[0]]], by_node[servers[numbers[0]]["node"]]
        holding = [claim for claim in of_node if claim.from_us <= now_us < claim.to_us]
        found[numbers] = list(_pools_in_cell([_Server(**servers[number]) for number in numbers], holding))
    return Pools(found[group, 0].astype(np.int64), found[group, 1], found[group, 2])


class _Server(NamedTuple):
    node: str
    upstream: str | None
    model: str
    server_gpus: float | None
    assigned_gpus: float | None
    head: str | None


def _pools_in_cell(servers: Sequence[_Server], claims: Sequence[Claim]) -> Iterator[tuple[int, float, float]]:
    """A record for a server's upstream comes first, then one for its model, and then the proxy's settings."""
    sizes = {(claim.head, claim.upstream, claim.model, "record"): claim.gpus for claim in claims}
    keys = []
    for server in servers:
        recorded = [(server.head, server.upstream, None, "record"), (server.head, None, server.model, "record")]
        key = next((key for key in recorded if key in sizes), None)
        if key is None and server.server_gpus and not server.head:
            key = (None, server.upstream, None, "settings")
            sizes[key] = max(sizes.get(key, 0), server.server_gpus)
        keys.append(key)
    # The settings also know the servers that ran no call in this cell, but not what a record has changed.
    stated = [] if claims else [server.assigned_gpus or 0 for server in servers]
    assigned, numbers = max([sum(sizes.values()), *stated]) or np.nan, list(sizes)
    for server, key in zip(servers, keys, strict=True):
        yield (numbers.index(key) + 1, sizes[key], assigned) if key else (-1 if server.head else 0, np.nan, assigned)
