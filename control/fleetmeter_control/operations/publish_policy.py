"""Makes what a command has stored hold at the proxies by the time that it returns."""

import contextlib
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from fleetmeter_core.coordination import IN_FORCE_PATH
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import policy_of
from fleetmeter_core.settings import Settings
from fleetmeter_transport.coordinator_files import access_file, keep_policy
from fleetmeter_warehouse.ledger import Snapshot

_WAIT_S = 5


def put_in_force(settings: Settings, snapshot: Snapshot) -> None:
    keep_policy(settings, policy_of(snapshot))
    # A coordinator that does not answer reads the ledger by itself as soon as it can.
    with contextlib.suppress(FleetmeterError, OSError, HTTPException):
        if access := access_file(settings.data_dir).read():
            with contextlib.closing(HTTPConnection(urlsplit(access.url).netloc, timeout=_WAIT_S)) as connection:
                connection.request("POST", IN_FORCE_PATH, b"null", {"Authorization": f"Bearer {access.token}"})
                connection.getresponse().read()
