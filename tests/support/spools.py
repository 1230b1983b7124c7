"""Calls that reach a `Books` through its spool."""

from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from tests.support.books import call, ndjson


def serve(books, calls, restarts=1, **fields):
    for _ in range(restarts):
        with SpoolWriter(books.settings.spool_dir) as spool:
            for _ in range(calls // restarts):
                spool.append("gpu-1", ndjson(call(**fields)))


def store(books):
    drain(books.step, lambda: spool_partitions(books.settings.spool_dir))
    return books.value("SELECT count(*) FROM calls")
