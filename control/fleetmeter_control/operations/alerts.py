"""Naming, removing and trying the receivers of alerts."""

import base64
import secrets
from typing import Annotated
lazy import asyncio

import msgspec

from fleetmeter_control.alerts.delivery import deliver, format_of, url_fault
from fleetmeter_control.alerts.files import Endpoint, create_endpoint, delete_endpoint, read_endpoint
from fleetmeter_control.alerts.receivers import receivers_in
from fleetmeter_control.operation import operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.alerts.alert import Alert
from fleetmeter_core.alerts.tracker import Notice
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import Conflict, NotFound
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.receivers import Receiver, ReceiverFormat
from fleetmeter_core.history import latest
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Reader

RECEIVERS_MAX = 20

# What was typed may be a Slack URL, so it is not repeated.
_NO_SUCH_RECEIVER = "There is no such receiver. `fleetmeter alert list` shows their ids."


class ReceiverChange(msgspec.Struct):
    id: str
    format: ReceiverFormat
    changed: bool


class ReceiverAdded(ReceiverChange):
    secret: Annotated[str | None, doc("What a webhook's messages are signed with. Null for Slack")]


class ReceiverTrial(msgspec.Struct):
    id: str
    failure: Annotated[str | None, doc("Null if the receiver took the alert")]


@operation("POST /v1/receivers")
def add_receiver(
    writer: LedgerWriter,
    *,
    url: Annotated[str, msgspec.Meta(max_length=2_000)],
    format: Annotated[ReceiverFormat, doc("Default: slack for Slack's own hosts, else webhook")] | None = None,
    name: Annotated[Name, doc("A note to tell it from others")] | None = None,
) -> ReceiverAdded:
    """Send alerts to a signed webhook or to Slack.

    The same URL again gives the same receiver and the same secret.
    """
    if fault := url_fault(url := url.strip()):
        raise BadParameter("url", fault)
    storage, receivers = writer.ledger.storage, receivers_in(writer.snapshot)
    known = next((id_ for id_ in receivers if (there := read_endpoint(storage, id_)) and there.url == url), None)
    if known:
        format, name = format or receivers[known].format, name or receivers[known].name
    elif len(receivers) >= RECEIVERS_MAX:
        raise Conflict(f"There are {RECEIVERS_MAX} receivers, which is the most. Remove one first.")
    id_, format = known or f"rc_{writer.mint('receiver')[:10]}", format or format_of(url)
    create_endpoint(storage, id_, Endpoint(url, f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"))
    changed = writer.store_if_different(Receiver(receiver_id=id_, format=format, name=name))
    if id_ not in receivers_in(writer.snapshot) or not (endpoint := read_endpoint(storage, id_)):
        delete_endpoint(storage, id_)
        raise Conflict("The receiver that this request added has been removed. Ask with another Idempotency-Key.")
    return ReceiverAdded(id_, format, changed, endpoint.secret if format == "webhook" else None)


@operation("DELETE /v1/receivers/{id}", creates_ledger=False)
def remove_receiver(writer: LedgerWriter, *, id: Name) -> ReceiverChange:
    """Stop sending alerts to a receiver.

    Its URL, its secret and the messages that wait for it are deleted.
    """
    if (receiver := latest(writer.snapshot.controls(Receiver)).get((id,))) is None:
        raise NotFound(_NO_SUCH_RECEIVER)
    changed = writer.store_if_different(checked(Receiver, **receiver.decision | {"removed": True}))
    if id not in receivers_in(writer.snapshot):
        delete_endpoint(writer.ledger.storage, id)
    return ReceiverChange(id, receiver.format, changed)


@operation("POST /v1/alerts/test")
def try_receivers(
    reader: Reader, *, id: Annotated[Name, doc("A receiver's. Default: all of them")] | None = None
) -> list[ReceiverTrial]:
    """Send a test alert, once, and say how each receiver answered."""
    receivers = [receiver for receiver in receivers_in(reader.snapshot).values() if id in (None, receiver.receiver_id)]
    if not receivers:
        raise NotFound(_NO_SUCH_RECEIVER if id else "There is no receiver. Add one with `fleetmeter alert add`.")
    now, text = fleet_clock.now(), "This is a test of Fleetmeter's alerts. Nothing is wrong."
    alert = Alert(kind="test", id=secrets.token_hex(8), severity="warning", text=text, since=now)

    async def trial(receiver: Receiver) -> ReceiverTrial:
        endpoint = read_endpoint(reader.snapshot.store.storage, receiver.receiver_id)
        failure = await deliver(endpoint, receiver.format, [Notice("started", now, alert)])
        return ReceiverTrial(receiver.receiver_id, failure.text if failure else None)

    async def trials() -> list[ReceiverTrial]:
        return await asyncio.gather(*map(trial, receivers))

    return asyncio.run(trials())
