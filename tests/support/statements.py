"""Node costs, timed calls and statements, for the tests of finance."""

import csv
import io
from contextlib import contextmanager
from decimal import Decimal

from fleetmeter_control.operations.billing import set_billing
from fleetmeter_control.operations.months import close_month
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.ledger import Change
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.reports.statements.exports import export
from tests.support.books import call


def node_cost(since, until=None, per_gpu_hour="4.40", **fields):
    dates = {"valid_from": f"{since}:00Z", "valid_until": until and f"{until}:00Z"}
    return {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": per_gpu_hour, **dates, **fields}


def ran(tenant, since, until, **fields):
    return call(tenant=tenant, sent_at=f"{since}:00Z", ended_at=f"{until}:00Z", **fields)


def two_tenants(day="2026-10-01"):
    """Two hours of one GPU, with two calls that overlap for a quarter hour, and share it equally."""
    return (
        node_cost(f"{day}T10:00", f"{day}T12:00"),
        ran("a", f"{day}T10:00", f"{day}T10:30", output_tokens=100_000),
        ran("b", f"{day}T10:15", f"{day}T10:45", output_tokens=900_000),
    )


def compact_each(books):
    """Compact every loose file of calls by itself, which leaves compacted files that overlap."""
    snapshot = books.snapshot()
    change = Change(changes_rows=False)
    for file in snapshot.files("call"):
        if not file.compacted:
            calls = snapshot.store.read(file).sort_by("ended_at")
            change.added += rewrite_calls(snapshot.store, calls, compacted=True)
            change.removed += snapshot.with_summaries(file)
    if change.added:
        books.ledger.commit(snapshot, change)


@contextmanager
def reader_of(books):
    with Reader(Database(books.ledger)) as reader:
        yield reader


def exported(books, month, file_format="csv", idle=None, tenant=None, by=()):
    with reader_of(books) as reader:
        filters = Filters.of({"tenant": tenant and [tenant]})
        return export(reader, filters, month, file_format, ",".join(by), idle)[0]


def rows_of(books, month, file_format="csv", **options):
    return list(csv.DictReader(io.StringIO(exported(books, month, file_format, **options).decode())))


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def total(rows, name):
    return sum(Decimal(row[name] or 0) for row in rows)


def close(books, month):
    with LedgerWriter(books.settings, "test") as writer:
        close_month(writer, month=month, force=True)


def with_billing(books, **fields):
    with LedgerWriter(books.settings, "test") as writer:
        set_billing(writer, **fields)
    return books
