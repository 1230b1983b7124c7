"""The runner that needs no broker: it reads the spool's partitions straight into the batch step."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from fleetmeter_core.records import Chunk, Log
from fleetmeter_streams.step import BATCH_BYTES_MAX, TEND_WAIT_S, StalePosition, Step

log = logging.getLogger(__name__)

Logs = Callable[[], Sequence[Log]]


def run_embedded(step: Step, logs: Logs, stop: threading.Event) -> None:
    """Read the logs until `stop` is set, and then what they still hold."""
    while not stop.is_set():
        started = time.monotonic()
        more = _read_batch(step, logs())
        next_round_at = started + step.pace.round_s
        while step.tend(TEND_WAIT_S) and not (more or stop.is_set()) and time.monotonic() < next_round_at:
            pass
        if not more:
            stop.wait(next_round_at - time.monotonic())
    # One batch, so that stopping is quick: a longer backlog is safe in the spool until the next start.
    _read_batch(step, logs())
    step.finish()


def drain(step: Step, logs: Logs) -> None:
    """Store all that the logs hold now."""
    while _read_batch(step, logs()):
        step.tend()
    while step.finish():
        pass


def _read_batch(step: Step, logs: Sequence[Log]) -> bool:
    """Commit one batch, and say whether more is waiting."""
    snapshot = step.ledger.snapshot()
    share = BATCH_BYTES_MAX // max(len(logs), 1)
    read: list[tuple[Log, Chunk]] = []
    for source in logs:
        if chunk := source.read_chunk(snapshot.position(source.name) or 0, snapshot.checksum(source.name), share):
            read.append((source, chunk))
    if not read:
        return False
    try:
        step.apply([chunk for _, chunk in read])
    except StalePosition:
        return True
    committed = step.ledger.snapshot()
    for source, chunk in read:
        if chunk.gap:
            log.error("Records were lost: %s", chunk.gap)
        source.release(committed.position(source.name) or 0)
    return any(chunk.cut_short for _, chunk in read)
