"""How often a worker reads its logs.

A commit of a few calls costs as much as one of hundreds. So after several small ones in a row, they come as seldom as
keeps a call within 3 s of a query.
"""

import time

_ROUND_S = 1
# On its way through Kafka, a call also waits for the shipper.
_SLOW_ROUND_S, _SLOW_ROUND_ON_KAFKA_S = 2.5, 2
_SMALL_BATCHES_IN_A_ROW, _SMALL_BATCH_BYTES = 5, 2**20


class Pace:
    def __init__(self, *, on_kafka: bool) -> None:
        self._slow_round_s = _SLOW_ROUND_ON_KAFKA_S if on_kafka else _SLOW_ROUND_S
        self._small_batches, self._last_batch_at = 0, 0.0

    @property
    def round_s(self) -> float:
        """How long after the start of a round the next batch should be read."""
        is_steady = self._small_batches >= _SMALL_BATCHES_IN_A_ROW and time.monotonic() - self._last_batch_at < _ROUND_S
        return self._slow_round_s if is_steady else _ROUND_S

    def note_batch(self, size_bytes: int) -> None:
        if time.monotonic() - self._last_batch_at >= self._slow_round_s + _ROUND_S:
            self._small_batches = 0
        self._small_batches = self._small_batches + 1 if size_bytes < _SMALL_BATCH_BYTES else 0
        self._last_batch_at = time.monotonic()
