"""What an API process sets up around its coordinator: its seat, its beacon, and the way in for its data folder."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fleetmeter_control.coordinator.service import STANDBY_INTERVAL_S, Coordinator
from fleetmeter_control.lease import Lease
from fleetmeter_control.presence import Beacon, Seat
from fleetmeter_core.clock import Pulse
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.keys import digest_of
from fleetmeter_core.settings import Settings
from fleetmeter_transport.coordinator_files import Access, access_file
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.shared_state import SharedState


@contextlib.asynccontextmanager
async def running_coordinator(
    settings: Settings, ledger: Ledger, access: Access, url: str, shipper: Pulse | None
) -> AsyncIterator[Coordinator]:
    """The data folder's proxies and commands use `access`, and other APIs `url`."""
    state = SharedState(ledger.storage)
    async with contextlib.AsyncExitStack() as stack:
        seat = stack.enter_context(Seat(settings, "api"))
        coordinator = Coordinator(settings, ledger, state, Lease(state, seat.process, url, seat.has_ended))
        stack.callback(coordinator.close)
        beacon = stack.enter_context(Beacon(state, seat, coordinator.pulse, digest_of(access.token.encode())))
        beacon.shipper = shipper
        await coordinator.start()
        door = _Door(settings, Access(access.url, access.token, seat.process), seat, coordinator)
        door.claim_if_due()
        stack.callback(door.close)
        running = asyncio.gather(coordinator.run(), door.keep())
        try:
            yield coordinator
        finally:
            await coordinator.resign()
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running


class _Door:
    """The file by which processes on the data folder find an API: the coordinator if it is there, else a standby."""

    def __init__(self, settings: Settings, access: Access, seat: Seat, coordinator: Coordinator) -> None:
        self._file, self._access = access_file(settings.data_dir), access
        self._seat, self._coordinator = seat, coordinator

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(1 if self._coordinator.is_leading else STANDBY_INTERVAL_S)
            self.claim_if_due()

    def claim_if_due(self) -> None:
        current = self._read()
        if current == self._access or not self._access.url:
            return
        if not current or not current.api or self._coordinator.is_leading or self._seat.has_ended(current.api):
            # On a folder that cannot be written, no proxy runs either.
            with contextlib.suppress(OSError):
                self._file.write(self._access)

    def close(self) -> None:
        if self._read() == self._access:
            self._file.path.unlink(missing_ok=True)

    def _read(self) -> Access | None:
        try:
            return self._file.read()
        except FleetmeterError:
            return None
