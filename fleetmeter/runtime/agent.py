"""The sampler by itself, for a node that has no proxy."""

import logging
import threading
from collections.abc import Callable

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.records import RECORD_BYTES_MAX
from fleetmeter_core.settings import Settings
from fleetmeter_producers.sampler import sampling
from fleetmeter_transport.shipper import shipping

_SEND_INTERVAL_S = 1

log = logging.getLogger(__name__)


def run_agent(settings: Settings, stop: threading.Event, send: Callable[[bytes], object] | None) -> None:
    """Until `stop` is set. Without `send`, samples go to the spool, and from there to Kafka if there is one."""
    if send is None:
        with shipping(settings), sampling(lambda: settings, is_on_node=True):
            stop.wait()
        return
    outbox = _Outbox(send)
    with sampling(lambda: settings, is_on_node=True, sink=outbox):
        while not stop.wait(_SEND_INTERVAL_S):
            outbox.flush()
    outbox.flush()


class _Outbox:
    """Keeps samples in memory while the API is away: as many as one request takes, which is hours of them."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send, self._lock = send, threading.Lock()
        self._lines = bytearray()
        self._is_failing = False

    def append(self, key: str, lines: bytes) -> None:
        with self._lock:
            if len(self._lines) + len(lines) <= RECORD_BYTES_MAX:
                self._lines += lines

    def flush(self) -> None:
        with self._lock:
            lines = bytes(self._lines)
        if not lines:
            return
        try:
            self._send(lines)
        except FleetmeterError as error:
            if not self._is_failing:
                log.warning("%s The samples are kept, and sent again.", error)
            self._is_failing = True
            return
        self._is_failing = False
        with self._lock:
            del self._lines[: len(lines)]
