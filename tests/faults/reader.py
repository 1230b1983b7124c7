"""A user with plain DuckDB, who queries all through the fault run."""

import contextlib
import sys
import threading

import duckdb
import numpy as np


class Reader(threading.Thread):
    """Each look compares every call's id with the look before."""

    def __init__(self, catalog, call_count):
        super().__init__(daemon=True)
        self.look_count = 0
        self.complaints = []
        self._catalog = str(catalog)
        self._seen = np.zeros(call_count, bool)
        self._seen_live = set()
        self._stopping = threading.Event()
        # The versions of the ledger that a restore may have left without some calls.
        self._restoring = []
        self._version = None

    def has_seen(self, call_count):
        """Whether the latest look had the first `call_count` generated calls."""
        return self._seen[:call_count].all()

    @contextlib.contextmanager
    def going_back(self, newest_version):
        self._restoring.append(range(first := newest_version(), sys.maxsize))
        yield
        self._restoring[-1] = range(first, newest_version())

    def stop(self):
        self._stopping.set()
        self.join()

    def run(self):
        while not self._stopping.wait(2):
            try:
                self._look()
            except duckdb.Error as error:
                self.complaints.append(f"Look {self.look_count} failed: {error}")

    def _look(self):
        with duckdb.connect(self._catalog, read_only=True, config={"threads": 1}) as connection:
            [(version,)] = connection.execute("SELECT version FROM snapshot").fetchall()
            if version == self._version:
                return
            numbers = connection.execute("SELECT id::INTEGER AS n FROM calls WHERE model != 'sim'")
            counts = np.bincount(numbers.fetchnumpy()["n"], minlength=len(self._seen))
            live = connection.execute("SELECT id FROM calls WHERE model = 'sim'").fetchall()
        doubled = (counts > 1).sum() + len(live) - len(set(live))
        vanished = (self._seen & (counts == 0)).sum() + len(self._seen_live.difference(live))
        if doubled or (vanished and not any(version in versions for versions in self._restoring)):
            self.complaints.append(f"Look {self.look_count} found {doubled} doubled and {vanished} vanished")
        self._seen, self._seen_live, self._version = counts > 0, set(live), version
        self.look_count += 1
