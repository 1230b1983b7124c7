"""A data folder from a backup, with a newer ledger in it."""

import shutil

import pytest

from fleetmeter_streams.verify import differences, gaps_ahead
from fleetmeter_transport.spool import SpoolWriter, spool_partitions, writer
from tests.support.spools import serve, store


@pytest.mark.parametrize("segment_bytes", [2**20, 1000])
@pytest.mark.parametrize("restarts_lost", [1, 4])
@pytest.mark.parametrize(("later_calls", "later_restarts"), [(150, 1), (150, 10), (20, 1), (1, 1)])
def test_no_later_call_is_skipped(
    books, tmp_path, monkeypatch, segment_bytes, restarts_lost, later_calls, later_restarts
):
    monkeypatch.setattr(writer, "SEGMENT_BYTES_MAX", segment_bytes)
    spool = books.settings.spool_dir
    serve(books, 10)
    store(books)
    shutil.copytree(spool, tmp_path / "backup")
    serve(books, 20, restarts_lost)
    assert store(books) == 30

    shutil.rmtree(spool)
    shutil.copytree(tmp_path / "backup", spool)
    serve(books, later_calls, later_restarts)
    assert list(gaps_ahead(books.ledger, spool_partitions(spool))) == []
    assert store(books) == 30 + later_calls
    assert (books.rejects(), list(differences(books.snapshot()))) == ([], [])


def test_an_ordinary_restart_reads_nothing_twice(books):
    for _ in range(3):
        with SpoolWriter(books.settings.spool_dir) as spool:
            spool.append("gpu-1", b"not JSON")
        SpoolWriter(books.settings.spool_dir).close()
        store(books)
    assert len(books.rejects()) == 3


def test_a_shipped_note_that_is_newer_than_the_segments_hides_no_record(books):
    serve(books, 1)
    [partition] = spool_partitions(books.settings.spool_dir)
    partition.mark_shipped(writer.SEGMENT_SPAN + 5000)
    serve(books, 3)
    assert len(partition.read(0, 2**20).records) == 3
