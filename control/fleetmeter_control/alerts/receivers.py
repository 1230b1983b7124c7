"""The receivers that the books name, and how delivery to each stands."""

import pyarrow as pa
lazy from yarl import URL

from fleetmeter_control.alerts.files import NO_ENDPOINT, read_endpoint, saved_alerts
from fleetmeter_core.alerts.outbox import Outbox
from fleetmeter_core.events.receivers import Receiver
from fleetmeter_core.history import latest
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.schema import TIME
from fleetmeter_warehouse.shared_state import SharedState

_RECEIVERS = pa.schema(
    dict.fromkeys(("id", "name", "format", "url"), pa.string())
    | {"waiting": pa.int64(), "delivered_at": TIME, "failure": pa.string()}
)


def receivers_in(snapshot: Snapshot) -> dict[str, Receiver]:
    return {event.receiver_id: event for event in latest(snapshot.controls(Receiver)).values() if not event.removed}


def receiver_list(reader: Reader, *, with_urls: bool = True) -> pa.Table:
    """A Slack URL is its own secret, so only its host is shown."""
    storage, rows = reader.snapshot.store.storage, []
    outboxes = saved_alerts(SharedState(storage)).outboxes
    for id_, receiver in receivers_in(reader.snapshot).items():
        outbox, endpoint, url = outboxes.get(id_, Outbox()), read_endpoint(storage, id_), None
        if endpoint and with_urls:
            url = f"{URL(endpoint.url).origin()}/..." if receiver.format == "slack" else endpoint.url
        delivery = len(outbox.waiting), outbox.delivered_at, outbox.failure if endpoint else NO_ENDPOINT
        rows.append(dict(zip(_RECEIVERS.names, (id_, receiver.name, receiver.format, url, *delivery), strict=True)))
    return pa.Table.from_pylist(rows, _RECEIVERS)
