"""Makes what an operation has stored hold at every proxy by the time that it returns."""

import contextlib
import time
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from fleetmeter_control.lease import RENEW_INTERVAL_S, Term, newest_term
from fleetmeter_control.presence import has_ended
from fleetmeter_core.coordination import IN_FORCE_PATH, LEASE_S, TAKEOVER_WAIT_S
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import policy_of
from fleetmeter_core.settings import Settings
from fleetmeter_transport.coordinator_files import access_file, coordinator_folder, keep_policy
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.shared_state import SharedState

_ANSWER_TIMEOUT_S = 6
_POLL_S = 0.1
# A standby takes a lease that has ended within this time.
_SUCCESSION_S = 0.5


def put_in_force(settings: Settings, snapshot: Snapshot) -> None:
    """With no coordinator it returns all the same. The next one reads the ledger before it answers a proxy."""
    keep_policy(settings, policy_of(snapshot))
    if not _ask_api_on_folder(settings):
        with contextlib.suppress(FleetmeterError):
            _watch_lease(settings, snapshot)


def _ask_api_on_folder(settings: Settings) -> bool:
    with contextlib.suppress(FleetmeterError, OSError, HTTPException):
        if access := access_file(settings.data_dir).read():
            connection = HTTPConnection(urlsplit(access.url).netloc, timeout=_ANSWER_TIMEOUT_S)
            with contextlib.closing(connection):
                connection.request("POST", IN_FORCE_PATH, b"null", {"Authorization": f"Bearer {access.token}"})
                return connection.getresponse().status == 200
    return False


def _watch_lease(settings: Settings, snapshot: Snapshot) -> None:
    """The coordinator notes in its lease what is in force, so this needs neither its address nor a key."""
    state, give_up_at = SharedState(snapshot.store.storage), time.monotonic() + TAKEOVER_WAIT_S
    seen, silent_at = None, 0.0
    while (term := newest_term(state)).renewal.in_force < snapshot.version:
        if term != seen:
            seen, silent_at = term, time.monotonic() + _patience_s(settings, term)
        if time.monotonic() >= min(silent_at, give_up_at):
            return
        time.sleep(_POLL_S)


def _patience_s(settings: Settings, term: Term) -> float:
    """How long a lease must stand still to show that there is no coordinator."""
    renewal = term.renewal
    is_old = time.time() - renewal.at_s > TAKEOVER_WAIT_S
    if renewal.released or has_ended(coordinator_folder(settings.data_dir), renewal.holder):
        return 0 if is_old else _SUCCESSION_S
    # It may only look old to a wrong clock, and is then renewed soon.
    return 2 * RENEW_INTERVAL_S if is_old else LEASE_S + _SUCCESSION_S
