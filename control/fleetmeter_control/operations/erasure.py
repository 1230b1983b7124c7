"""Forgetting a user."""

import secrets
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from fleetmeter_control.operation import operation
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.erasure import Forgotten, name_digest
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.forget import forgotten_in, forgotten_rows
lazy from fleetmeter_transport.kafka.topic import longest_retention


class UserForgotten(msgspec.Struct):
    changed: Annotated[bool, doc("False if the user had been forgotten before")]
    calls: Annotated[int, doc("How many stored calls had the user")]
    kafka_expires_at: Annotated[datetime | None, doc("By when Kafka deletes what it holds now, if that is known")]
    notes: Annotated[list[str], doc("Where the name may still be")]


@operation("POST /v1/erasures", dry_runs=True, creates_ledger=False)
def forget_user(writer: LedgerWriter, *, user: Name) -> UserForgotten:
    """Take a user's name out of the books, for good.

    Their calls stay, with no user, so totals and statements do not change. Calls that arrive later lose the name too.
    """
    snapshot = writer.snapshot
    # With one salt for all, a batch hashes each of its users once.
    salt = next((erasure.salt for erasure in snapshot.controls(Erasure)), None) or secrets.token_hex(16)
    erasure = Erasure(salt=salt, digest=name_digest(salt, user), length=len(user))
    only_them = Forgotten([erasure])
    users = (snapshot.store.read(file, ["user"])[0] for file in snapshot.files("call"))
    calls = sum(int(forgotten_rows(column, only_them).sum()) for column in users)
    if changed := not forgotten_in(snapshot).stand_in(user):
        writer.store_changes([erasure])
    if not writer.dry_run:
        writer.step.erase()
    expires_at, notes = _kafka_expiry(writer.settings.kafka) if writer.settings.kafka.servers else (None, [])
    notes.append("A backup has the name until it is next brought up to date. Exports and imported files are untouched.")
    return UserForgotten(changed, calls, expires_at, notes)


def _kafka_expiry(kafka: KafkaSettings) -> tuple[datetime | None, list[str]]:
    spools = "Other nodes' spools drop the calls that they have shipped within 15 minutes."
    try:
        retention = longest_retention(kafka)
    except FleetmeterError as error:
        return None, [f"Topic {kafka.topic} has the name until its retention ends, which is not known: {error}", spools]
    if retention is None:
        return None, [f"Topic {kafka.topic} has the name for good, since its retention.ms sets no limit.", spools]
    expires_at = datetime.now(UTC) + retention
    return expires_at, [f"Kafka's copy, in topic {kafka.topic}, expires by {expires_at:%Y-%m-%d %H:%M} UTC.", spools]
