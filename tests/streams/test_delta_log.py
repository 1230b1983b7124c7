"""What the ledger counts on in Delta's log, tried on the real library."""

import os
import time

import pytest
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger import Change, Conflict, Ledger, table
from tests.support.books import Books, call, price


@pytest.fixture
def books(tmp_path, monkeypatch):
    """With checkpoints at versions 4, 9, 14 and so on."""
    monkeypatch.setitem(table._PROPERTIES, "delta.checkpointInterval", "5")
    return Books(tmp_path)


def commit_up_to(books, version):
    while (snapshot := books.snapshot()).version < version:
        books.ledger.commit(snapshot, Change(positions={"busy": snapshot.version + 1}))


def age(paths):
    for path in paths:
        os.utime(path, (time.time() - 48 * 3600,) * 2)


def logged_versions(folder):
    return sorted(int(path.stem) for path in folder.glob("ledger/_delta_log/*.json"))


def test_positions_and_replaced_files_outlast_the_entries_that_named_them(books, tmp_path):
    books.ledger.commit(books.snapshot(), Change(positions={"quiet": 2**40}, checksums={"quiet": 2**32}))
    books.store(call(output_tokens=1))
    books.store(price(per_million_output=1))
    left_behind = Ledger(books.settings)
    commit_up_to(books, 10)
    age(tmp_path.rglob("ledger/**/*"))
    commit_up_to(books, 14)

    assert logged_versions(tmp_path) == list(range(9, 15))
    snapshot = left_behind.snapshot()
    assert (snapshot.position("quiet"), snapshot.checksum("quiet"), snapshot.position("busy")) == (2**40, 2**32, 14)
    assert books.ledger.remove_old_files() == 0


def test_the_first_checkpoint_after_a_quiet_spell_takes_nothing_from_a_reader(books, tmp_path):
    books.store(call())
    commit_up_to(books, 8)
    age(tmp_path.glob("ledger/_delta_log/*"))
    snapshot = Ledger(books.settings).snapshot()
    commit_up_to(books, 9)
    assert (len(snapshot.files("call")), snapshot.position("busy")) == (1, 8)


@pytest.mark.parametrize("remains", [b"", None], ids=["left empty", "deleted as damaged"])
def test_a_power_cut_before_a_checkpoint_is_on_disk_loses_nothing(books, tmp_path, remains):
    books.store(call())
    commit_up_to(books, 8)
    age(tmp_path.glob("ledger/_delta_log/*"))
    commit_up_to(books, 9)
    for name in (f"{9:020d}.checkpoint.parquet", "_last_checkpoint"):
        (path := tmp_path / "ledger/_delta_log" / name).unlink()
        if remains is not None:
            path.write_bytes(remains)
    restarted = Books(tmp_path)
    restarted.store(call())
    assert (restarted.value("SELECT count(*) FROM calls"), restarted.snapshot().position("busy")) == (2, 9)


def test_a_writer_knows_the_positions_that_another_has_moved_since_its_own_commit(books):
    other = Ledger(books.settings)
    books.ledger.commit(books.snapshot(), Change(positions={"a": 1, "b": 1}))
    other.commit(other.snapshot(), Change(positions={"a": 2}))
    assert books.snapshot().position("a") == 2
    books.ledger.commit(books.snapshot(), Change(positions={"b": 3}))
    assert (books.snapshot().position("a"), books.snapshot().position("b")) == (2, 3)


def test_of_two_commits_that_set_out_together_only_the_first_lands(books, monkeypatch):
    real_commit, other = DeltaTable.create_write_transaction, Ledger(books.settings)

    def overtaken(*arguments, **options):
        monkeypatch.undo()
        other.commit(other.snapshot(), Change(positions={"first": 1}))
        real_commit(*arguments, **options)

    monkeypatch.setattr(DeltaTable, "create_write_transaction", overtaken)
    with pytest.raises(Conflict):
        books.ledger.commit(books.snapshot(), Change(positions={"second": 1}))
    assert (books.snapshot().position("first"), books.snapshot().position("second")) == (1, None)


def test_a_commit_that_landed_counts_even_if_its_answer_was_lost(books, monkeypatch):
    real_commit = DeltaTable.create_write_transaction

    def sent_twice(*arguments, **options):
        real_commit(*arguments, **options)
        raise CommitFailedError

    monkeypatch.setattr(DeltaTable, "create_write_transaction", sent_twice)
    result = books.store(call())
    assert (result.stored, result.repeated, books.value("SELECT count(*) FROM calls")) == (1, 0, 1)


def test_maintenance_leaves_alone_what_else_is_kept_beside_the_ledger(books, tmp_path):
    books.store(call())
    strangers = [tmp_path / "ledger" / path for path in ("notes.txt", "copy/kind=call/day=2026-12-01/old.parquet")]
    for path in strangers:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    age(strangers)
    books.ledger.remove_old_files()
    assert all(path.exists() for path in strangers)


def test_a_log_that_cannot_be_read_is_named_in_one_line(books, tmp_path):
    books.store(call())
    snapshot = Ledger(books.settings).snapshot()
    (tmp_path / "ledger/_delta_log").rename(tmp_path / "gone")
    for read in (snapshot.files, snapshot.position):
        with pytest.raises(FleetmeterError, match="Cannot use the ledger in"):
            read("call")
