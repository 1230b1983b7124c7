"""What lies beside the ledger's table: receivers' URLs and secrets, and the alerts that the coordinator has saved."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fleetmeter_core.alerts.alert import Alert
from fleetmeter_core.alerts.outbox import Outbox
from fleetmeter_warehouse.ledger.storage import LocalStorage, Storage
from fleetmeter_warehouse.shared_state import STATE_FOLDER, SharedState

ALERTS_FILE = "alerts.json"
NO_ENDPOINT = "Its URL is missing, as after a restore. Remove it, and add it again."

_FOLDER = f"{STATE_FOLDER}/receivers"


class SavedAlerts(msgspec.Struct):
    open: list[Alert] = []
    # By the receiver's id.
    outboxes: dict[str, Outbox] = {}


@dataclass(frozen=True)
class Endpoint:
    """It is in no event, so no view, topic or backup has it."""

    url: str = field(repr=False)
    secret: str = field(repr=False)


def saved_alerts(state: SharedState) -> SavedAlerts:
    return state.load(ALERTS_FILE, SavedAlerts) or SavedAlerts()


def read_endpoint(storage: Storage, receiver_id: str) -> Endpoint | None:
    with storage.naming_failures():
        try:
            return msgspec.json.decode(storage.read(f"{_FOLDER}/{receiver_id}"), type=Endpoint)
        except FileNotFoundError, ValueError:
            return None


def create_endpoint(storage: Storage, receiver_id: str, endpoint: Endpoint) -> None:
    """One that is there already stays."""
    if isinstance(storage, LocalStorage):
        # Analysts may read the rest of the ledger's folder.
        with storage.naming_failures():
            Path(storage.root, _FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
    storage.create(f"{_FOLDER}/{receiver_id}", msgspec.json.encode(endpoint))


def delete_endpoint(storage: Storage, receiver_id: str) -> None:
    with storage.naming_failures():
        storage.delete(f"{_FOLDER}/{receiver_id}")
