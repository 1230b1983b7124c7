"""How a worker or an API shows that it is alive: it rewrites a file of its own in the shared state.

Nothing here compares two machines' clocks. The coordinator only looks whether the file still changes.
"""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import secrets
import threading
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO, Literal

import msgspec

from fleetmeter_control.lease import LeaseClock
from fleetmeter_core.clock import Pulse
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_transport.coordinator_files import coordinator_folder
from fleetmeter_warehouse.shared_state import SharedState

PRESENCE_FOLDER = "present"
BEAT_INTERVAL_S = 3.0
# A worker that used this much CPU time since its last beat is busy with a long batch, and has not stalled.
_BUSY_CPU_S = 0.3

log = logging.getLogger(__name__)


class Presence(msgspec.Struct, kw_only=True, frozen=True):
    role: Literal["worker", "api"]
    name: str
    # By the process's own clock.
    at: datetime
    stalled: bool = False
    # None if it has no shipper.
    shipper_stalled: bool | None = None
    # The SHA-256 of the token that an API gives to the proxies and commands on its data folder.
    token_digest: str | None = None


class Seat(contextlib.ExitStack):
    """A locked file in the data folder, so that a restarted process has the name of the one that it replaces."""

    def __init__(self, settings: Settings, role: Literal["worker", "api"]) -> None:
        super().__init__()
        self.role = role
        self.process = secrets.token_hex(8)
        self._folder = coordinator_folder(settings.data_dir)
        self._predecessor = None
        place = self.process
        # On a folder that cannot be written, each start has a new name.
        with contextlib.suppress(OSError):
            file = self._claim()
            place, self._predecessor = file.name, _occupant(file)
            file.truncate(0)
            file.write(self.process.encode())
            self.process = _occupant(file)
            self.push(partial(_vacate, file))
        self.key = hashlib.sha256(f"{settings.node}\0{place}".encode()).hexdigest()[:12]
        self.name = f"{settings.node}/{self.key[:4]}"

    def has_ended(self, process: str) -> bool:
        return process == self._predecessor or has_ended(self._folder, process)

    def _claim(self) -> IO[bytes]:
        self._folder.mkdir(parents=True, exist_ok=True)
        # A dead process's seat goes first, or it would stay listed as down beside the one that has replaced it.
        occupied = [path for path in sorted(self._folder.glob(f"{self.role}-*.seat")) if path.stat().st_size]
        numbered = (self._folder / f"{self.role}-{number}.seat" for number in itertools.count())
        for path in itertools.chain(occupied, numbered):
            with contextlib.ExitStack() as stack, contextlib.suppress(BlockingIOError):
                file = stack.enter_context(path.open("a+b", buffering=0))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.push(stack.pop_all())
                return file
        raise AssertionError


def has_ended(folder: Path, process: str) -> bool:
    """Whether it had a seat in this folder and is gone. Of a process elsewhere, only silence can tell."""
    for path in folder.glob("*.seat"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if _occupant(file) == process:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return True
    return False


def _vacate(file: IO[bytes], failure: type[BaseException] | None, *details: object) -> None:
    if failure is None:
        with contextlib.suppress(OSError):
            file.truncate(0)


def _occupant(file: IO[bytes]) -> str:
    # A copy of the folder has the same text and no lock, though the process still runs. Its inode differs.
    return f"{os.pread(file.fileno(), 64, 0).decode(errors='replace')}-{os.fstat(file.fileno()).st_ino}"


class Beacon(contextlib.AbstractContextManager["Beacon"]):
    """Beats from a thread during its block. The process is missed unless the block ends without an error."""

    def __init__(self, state: SharedState, seat: Seat, work: Pulse, token_digest: str | None = None) -> None:
        self.shipper: Pulse | None = None
        self._state, self._seat, self._work, self._token_digest = state, seat, work, token_digest
        self._file = f"{PRESENCE_FOLDER}/{seat.role}-{seat.key}.json"
        # An API may be the one that sets the time.
        self._clock = LeaseClock(state) if seat.role == "worker" else None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="beacon", daemon=True)

    def __enter__(self) -> Beacon:
        if self._clock:
            self._clock.learn_if_in_doubt()
        self._thread.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._stop.set()
        self._thread.join()
        if failure is None:
            with contextlib.suppress(FleetmeterError):
                self._state.delete(self._file)

    def _run(self) -> None:
        cpu_s, failing = time.process_time(), False
        while not self._stop.is_set():
            if self._clock:
                self._clock.look()
            cpu_s, before_s = time.process_time(), cpu_s
            presence = Presence(
                role=self._seat.role,
                name=self._seat.name,
                at=datetime.now(UTC),
                stalled=self._work.has_stalled and cpu_s - before_s < _BUSY_CPU_S,
                shipper_stalled=self.shipper.has_stalled if self.shipper else None,
                token_digest=self._token_digest,
            )
            try:
                self._state.write(self._file, msgspec.json.encode(presence))
                failing = False
            except FleetmeterError as error:
                if not failing:
                    log.warning("The fleet will take this %s for dead. %s", self._seat.role, error)
                failing = True
            self._stop.wait(BEAT_INTERVAL_S)
