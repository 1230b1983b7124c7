import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import pyarrow as pa

# About what a table's own objects and its key take.
_OVERHEAD_BYTES = 8_192


class TableCache:
    """Tables that never go stale, up to a size. The one that has been unused longest makes room."""

    def __init__(self, bytes_max: int) -> None:
        self._room_bytes = bytes_max
        self._tables: OrderedDict[Hashable, tuple[pa.Table, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], pa.Table]) -> pa.Table:
        with self._lock:
            if key in self._tables:
                self._tables.move_to_end(key)
                return self._tables[key][0]
        table = make()
        size_bytes = table.get_total_buffer_size() + _OVERHEAD_BYTES
        with self._lock:
            if key not in self._tables:
                self._tables[key] = table, size_bytes
                self._room_bytes -= size_bytes
            while self._room_bytes < 0:
                self._room_bytes += self._tables.popitem(last=False)[1][1]
        return table
