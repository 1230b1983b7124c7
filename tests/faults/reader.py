"""A user with plain DuckDB, who queries all through the fault run."""

import threading

import duckdb
import numpy as np

from tests.faults.traffic import LIVE_TENANT


class Reader(threading.Thread):
    """Each look compares every call's id with the look before."""

    def __init__(self, catalog, call_count):
        super().__init__(daemon=True)
        self.stopping = threading.Event()
        self.look_count = 0
        self.failure = None
        self._catalog = str(catalog)
        self._seen = np.zeros(call_count, bool)
        self._seen_live = set()

    def has_seen(self, call_count):
        """Whether the first `call_count` generated calls have all been seen."""
        if self.failure:
            raise self.failure
        return self._seen[:call_count].all()

    def run(self):
        try:
            while not self.stopping.wait(0.3):
                self._look()
        except Exception as error:
            self.failure = error

    def _look(self):
        with duckdb.connect(self._catalog, read_only=True, config={"threads": 1}) as connection:
            numbers = connection.execute("SELECT id::INTEGER AS n FROM calls WHERE tenant != ?", [LIVE_TENANT])
            counts = np.bincount(numbers.fetchnumpy()["n"], minlength=len(self._seen))
            live = connection.execute("SELECT id FROM calls WHERE tenant = ?", [LIVE_TENANT]).fetchall()
        doubled = (counts > 1).sum() + len(live) - len(set(live))
        vanished = (self._seen & (counts == 0)).sum() + len(self._seen_live.difference(live))
        assert not doubled and not vanished, f"Look {self.look_count} found {doubled} doubled and {vanished} vanished"
        self._seen, self._seen_live = counts > 0, set(live)
        self.look_count += 1
