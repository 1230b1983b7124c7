"""Knows a call again after retention has summed it up, by a hash of its identity."""

import hashlib

import numpy as np
import pyarrow as pa

from fleetmeter_streams.pairing import SKEW_MAX_US
from fleetmeter_warehouse.columns import DAY_US, Flags, Integers, integers
from fleetmeter_warehouse.kinds import dropped_call
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.ledger.files import day_bounds_us
from fleetmeter_warehouse.summed import summed_days

# A late call to a day of a million is taken for one of them once in 280 million times. Stored hashes fix this length.
_HASH_BYTES = 6


def _identity_hashes(calls: pa.Table) -> Integers:
    identities = zip(
        calls["node"].to_pylist(), calls["id"].to_pylist(), integers(calls["ended_at"]).tolist(), strict=True
    )
    texts = (f"{ended_us} {len(node)} {node}{id_}".encode() for node, id_, ended_us in identities)
    digests = (hashlib.blake2b(text, digest_size=_HASH_BYTES).digest() for text in texts)
    return np.fromiter(map(int.from_bytes, digests), np.int64, len(calls))


def dropped_rows(calls: pa.Table) -> pa.Table:
    return pa.table([np.diff(np.sort(_identity_hashes(calls)), prepend=0)], schema=dropped_call.KIND.schema)


def were_dropped(snapshot: Snapshot, calls: pa.Table) -> Flags:
    found = np.zeros(len(calls), bool)
    if files := snapshot.files(dropped_call.KIND.name):
        days = integers(calls["ended_at"]) // DAY_US
        present = set(np.unique(days).tolist())
        for file in files:
            if (day := day_bounds_us(file.day)[0] // DAY_US) in present:
                rows = np.flatnonzero((days == day) & ~found)
                hashes = _identity_hashes(calls.select(["node", "id", "ended_at"]).take(rows))
                found[rows] = np.isin(hashes, integers(snapshot.store.read(file)[0]).cumsum())
    return found


def is_near_sums(snapshot: Snapshot, rows: pa.Table) -> Flags:
    """Whether another sender's view of the same call may have ended on a summed day, and be gone."""
    days = [day_bounds_us(day)[0] // DAY_US for day in summed_days(snapshot)]
    ended_us = integers(rows["ended_at"])
    return np.isin((ended_us - SKEW_MAX_US) // DAY_US, days) | np.isin((ended_us + SKEW_MAX_US) // DAY_US, days)
