"""Keeps this proxy on the fleet's time, also through a restart while no coordinator answers."""

import contextlib
import logging
from pathlib import Path

import msgspec

from fleetmeter_core.clock import LARGE_OFFSET_S, OffsetNews, fleet_clock, steady_s
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_transport.coordinator_files import PrivateFile, coordinator_folder

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

log = logging.getLogger(__name__)


class _Origin(msgspec.Struct):
    """The fleet's time less the machine's steady time, which holds until the machine is restarted."""

    boot: str
    origin_s: float


class NodeClock:
    def __init__(self, data_dir: Path) -> None:
        self._file = PrivateFile(coordinator_folder(data_dir) / "clock.json", msgspec.json.Decoder(_Origin).decode)
        self._boot: str | None = None
        self._saved_s, self._news = 0.0, OffsetNews()
        with contextlib.suppress(OSError, FleetmeterError):
            self._boot = _BOOT_ID.read_text()
            if (saved := self._file.read()) and saved.boot == self._boot:
                self._saved_s = saved.origin_s
                fleet_clock.learn(saved.origin_s + steady_s())

    def learn(self, fleet_s: float, round_trip_s: float) -> None:
        fleet_clock.learn(fleet_s, round_trip_s=round_trip_s)
        origin_s = fleet_clock.seconds() - steady_s()
        if self._boot and abs(origin_s - self._saved_s) > LARGE_OFFSET_S:
            self._saved_s = origin_s
            with contextlib.suppress(OSError):
                self._file.write(_Origin(self._boot, origin_s))
        if news := self._news.of(fleet_clock.offset_s):
            log.warning("The clock of this machine %s", news)
