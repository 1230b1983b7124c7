"""Allocators keep the pages of the largest job so far, so a process that never asks for them back only ever grows."""

import ctypes
import gc

import pyarrow as pa

RELEASE_INTERVAL_S = 30
# A DuckDB keeps a little of each statement until it is closed, so one that is in constant use is replaced this often.
DUCKDB_LIFETIME_S = 300


def exempt_from_collections() -> None:
    """For a service that has started. Going through its modules' objects would stall it for a tenth of a second."""
    gc.freeze()


def release_free_memory() -> None:
    # Python would leave cycles that have lived a while for half an hour.
    gc.collect()
    pa.default_memory_pool().release_unused()
    # Only glibc has it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
