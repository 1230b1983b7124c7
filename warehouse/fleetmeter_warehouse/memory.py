"""Allocators keep the pages of the largest job so far, so a process that never asks for them back only ever grows."""

import ctypes

import pyarrow as pa

RELEASE_INTERVAL_S = 30
# A DuckDB keeps a little of each statement until it is closed, so one that is in constant use is replaced this often.
DUCKDB_LIFETIME_S = 300


def release_free_memory() -> None:
    pa.default_memory_pool().release_unused()
    # Only glibc has it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
