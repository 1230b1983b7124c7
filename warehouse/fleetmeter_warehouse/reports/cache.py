import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
from cachetools import LRUCache

from fleetmeter_warehouse.ledger import DataFile, Snapshot

# About what a table's own objects and its key take.
_OVERHEAD_BYTES = 8_192


@dataclass(frozen=True, slots=True)
class _Entry:
    key: Hashable
    sources: Sequence[DataFile] = field(default=(), compare=False)


class TableCache:
    """Tables that were made from files, and so never go stale, up to a size. Safe to share between threads."""

    def __init__(self, bytes_max: int) -> None:
        self.bytes_max = bytes_max
        self._tables: LRUCache[_Entry, pa.Table] = LRUCache(bytes_max, _size_bytes)
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> pa.Table | None:
        with self._lock:
            return self._tables.get(_Entry(key))

    def keep(self, key: Hashable, sources: Sequence[DataFile], table: pa.Table) -> pa.Table:
        # A table that is larger than the whole cache is not kept.
        with self._lock, suppress(ValueError):
            self._tables[_Entry(key, sources)] = table
        return table

    def get(self, key: Hashable, sources: Sequence[DataFile], make: Callable[[], pa.Table]) -> pa.Table:
        found = self.find(key)
        return self.keep(key, sources, make()) if found is None else found

    def forget_replaced(self, snapshot: Snapshot) -> None:
        """Under traffic a file is replaced each second, and its tables would fill the cache to no use."""
        with self._lock:
            for entry in [entry for entry in self._tables if not all(map(snapshot.holds, entry.sources))]:
                del self._tables[entry]

    def __len__(self) -> int:
        return len(self._tables)


def _size_bytes(table: pa.Table) -> int:
    return int(table.get_total_buffer_size()) + _OVERHEAD_BYTES
