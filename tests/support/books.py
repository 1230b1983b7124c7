"""A ledger in a temporary folder, fed through the real batch step."""

import itertools
import json
import re
import secrets
from datetime import UTC, datetime

import msgspec

from fleetmeter_core.events.admission import Key
from fleetmeter_core.keys import digest_of, key_id_from, secret_from
from fleetmeter_core.settings import Settings
from fleetmeter_streams.step import Sender, Step
from fleetmeter_warehouse.catalog import connect, views

_ids = itertools.count(1)


def call(**fields):
    """A call event with all that it needs."""
    return {
        "type": "call",
        "id": f"c{next(_ids)}",
        "node": "gpu-1",
        "provider": "local",
        "model": "smol",
        "tenant": "acme",
        "ended_at": "2026-12-01T10:00:00Z",
        **fields,
    }


def timing(of_call, **fields):
    return {"type": "timing", "id": of_call["id"], **fields}


def price(**fields):
    return {"type": "price", "provider": "local", "model": "smol", "valid_from": "2026-01-01T00:00:00Z", **fields}


def mint_secret():
    """A new key's id and its secret."""
    key_id = key_id_from(secrets.token_hex())
    return key_id, secret_from(key_id, secrets.token_hex())


def mint_key(role, **fields):
    """A key's event, and its secret."""
    key_id, secret = mint_secret()
    return Key(id=key_id, role=role, digest=digest_of(secret.encode()), **fields), secret


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ndjson(*events):
    """One record. Bytes are taken as a line as they are."""
    return b"".join((event if isinstance(event, bytes) else msgspec.json.encode(event)) + b"\n" for event in events)


class Books:
    def __init__(self, folder, **settings):
        self.settings = msgspec.convert({"data": str(folder), **settings}, Settings)
        self.step = Step(self.settings)
        self.ledger = self.step.ledger

    def store(self, *events):
        return self.step.store([ndjson(*events)], Sender.named("test"))

    def snapshot(self):
        return self.ledger.snapshot()

    def rows(self, query):
        # Creating every view takes ten times as long as most queries.
        with connect(self.snapshot(), views().keys() & re.findall(r"\w+", query)) as connection:
            return connection.sql(query).fetchall()

    def value(self, query):
        [(value,)] = self.rows(query)
        return value

    def rejects(self):
        rows = self.rows("SELECT reason, origin, fields FROM rejects ORDER BY rejected_at, origin")
        return [(reason, origin, fields and json.loads(fields)) for reason, origin, fields in rows]
