"""Node costs, timed calls and statements, for the tests of finance."""

import csv
import io
from contextlib import contextmanager
from decimal import Decimal

from fleetmeter.cli.months import close_month, ready_statement
from fleetmeter_warehouse.kinds import call as call_kind
from fleetmeter_warehouse.ledger import Change
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.statements.exports import export
from fleetmeter_warehouse.reports.statements.statement import statement
from tests.support.books import call


def node_cost(since, until=None, per_gpu_hour="4.40", **fields):
    dates = {"valid_from": f"{since}:00Z", "valid_until": until and f"{until}:00Z"}
    return {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": per_gpu_hour, **dates, **fields}


def ran(tenant, since, until, **fields):
    return call(tenant=tenant, sent_at=f"{since}:00Z", ended_at=f"{until}:00Z", **fields)


def two_tenants(day="2026-10-01"):
    """Two hours of one GPU, with two calls that overlap for a quarter of an hour."""
    return (
        node_cost(f"{day}T10:00", f"{day}T12:00"),
        ran("a", f"{day}T10:00", f"{day}T10:30", input_tokens=900_000, output_tokens=100_000),
        ran("b", f"{day}T10:15", f"{day}T10:45", input_tokens=100_000, output_tokens=900_000),
    )


def compact_each(books):
    """Pack every loose file of calls by itself, which leaves compacted files that overlap."""
    snapshot = books.snapshot()
    change = Change(changes_rows=False)
    for file in snapshot.files("call"):
        if not file.compacted:
            calls = snapshot.store.read(file).sort_by("ended_at")
            change.added += snapshot.store.write(call_kind.KIND, calls, compacted=True)
            change.removed += snapshot.with_summaries(file)
    if change.added:
        books.ledger.commit(snapshot, change)


@contextmanager
def reader_of(books):
    with Reader(Database(books.ledger)) as reader:
        yield reader


def exported(books, month, file_format="csv", idle="line", tenant=None):
    with reader_of(books) as reader:
        return export(statement(reader, month), file_format, idle, tenant)


def rows_of(books, month, file_format="csv", **options):
    return list(csv.DictReader(io.StringIO(exported(books, month, file_format, **options).decode())))


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def total(rows, name):
    return sum(Decimal(row[name] or 0) for row in rows)


def ready(books, month):
    with reader_of(books) as reader:
        return ready_statement(reader, month)


def close(books, month):
    close_month(books.settings, ready(books, month))
