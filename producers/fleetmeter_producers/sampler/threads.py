"""Each source has a thread, so that a hung driver or a frozen server holds up neither the streams nor the others."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.settings import Settings
from fleetmeter_producers.sampler.sources import NVML, Source, sources
from fleetmeter_producers.sampler.windows import Read, Reading, Series, Window
from fleetmeter_transport.spool import SpoolWriter

SETTINGS_PERIOD_S = 1
# A server that has no metrics logs each request for them, so it is asked ever more rarely.
BACKOFF_FACTOR = 4
BACKOFF_MAX_S = 600
STOP_WAIT_MAX_S = 1

log = logging.getLogger(__name__)


class Sink(Protocol):
    def append(self, key: str, lines: bytes) -> None: ...


@contextlib.contextmanager
def sampling(
    current_settings: Callable[[], Settings], *, is_on_node: bool = False, sink: Sink | None = None
) -> Iterator[None]:
    """Sample into the spool or the sink until the block ends, and follow the settings as they are reloaded."""
    stop = threading.Event()
    supervise = partial(_supervise, current_settings, stop, is_on_node, sink)
    supervisor = threading.Thread(target=supervise, name="sampler", daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stop.set()
        supervisor.join(2 * STOP_WAIT_MAX_S)


def _supervise(
    current_settings: Callable[[], Settings], stop: threading.Event, is_on_node: bool, sink: Sink | None
) -> None:
    pollers: dict[Source, _Poller] = {}
    applied = None
    with contextlib.closing(_LazySpool(current_settings().spool_dir)) as spool:
        while not stop.is_set():
            if (settings := current_settings()) != applied:
                applied, wanted = settings, set(sources(settings, is_on_node=is_on_node))
                _stop([pollers.pop(source) for source in pollers.keys() - wanted])
                pollers |= {source: _Poller(source, sink or spool) for source in wanted - pollers.keys()}
            stop.wait(SETTINGS_PERIOD_S)
        _stop(list(pollers.values()))


def _stop(pollers: list[_Poller]) -> None:
    deadline = time.monotonic() + STOP_WAIT_MAX_S
    for poller in pollers:
        poller.stop.set()
    for poller in pollers:
        poller.thread.join(max(deadline - time.monotonic(), 0))


class _LazySpool:
    """It claims a partition at the first sample, so a node with nothing to sample leaves no trace."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._writer: SpoolWriter | None = None
        self._closed = False

    def append(self, key: str, lines: bytes) -> None:
        # The last of the disk is for calls, and the proxy says when it is full.
        with self._lock, contextlib.suppress(FleetmeterError):
            if not self._closed:
                self._writer = self._writer or SpoolWriter(self._folder)
                if self._writer.has_room():
                    self._writer.append(key, lines)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._writer:
                self._writer.close()


class _Poller:
    def __init__(self, source: Source, sink: Sink) -> None:
        self._source, self._sink = source, sink
        self._series: dict[tuple[str, ...], Series] = {}
        self._backoff_s = 0.0
        self._missed = False
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"sampler-{source.node}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        period_s = self._source.period_s
        with self._source.open() as read:
            self._poll(read)
            while not self.stop.wait(self._backoff_s + period_s - fleet_clock.seconds() % period_s):
                self._poll(read)
            if self._source.target == NVML:
                # The driver answers at once, so the last second's energy need not be lost.
                self._poll(read)
        self._write(window for series in self._series.values() for window in series.close())

    def _poll(self, read: Read) -> None:
        source = self._source
        try:
            readings = read()
        except OSError:
            # It is down, and may be back at any moment.
            readings = []
        else:
            longer_s = min(BACKOFF_FACTOR * self._backoff_s or source.period_s, BACKOFF_MAX_S)
            self._backoff_s = 0 if readings or self._series or source.named_as else longer_s
        if source.named_as and not readings and not self._missed:
            log.warning("%s gives no readings. It is asked again until it does.", source.named_as)
        self._missed = not readings
        self._write(
            self._windows({tuple(reading.names.values()): reading for reading in readings}, fleet_clock.seconds())
        )

    def _windows(self, readings: dict[tuple[str, ...], Reading], now_s: float) -> Iterator[Window]:
        for key, series in self._series.items():
            # One that is missing stays known, since its counters will tell what it used meanwhile.
            yield from series.add(readings[key], now_s, self._source.interval_s) if key in readings else series.close()
        self._series |= {key: Series(reading, now_s) for key, reading in readings.items() if key not in self._series}

    def _write(self, windows: Iterable[Window]) -> None:
        if samples := [sample for window in windows if (sample := self._source.sample(window))]:
            self._sink.append(self._source.node, encode_lines(samples))
