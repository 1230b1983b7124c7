"""The ledger's log, with delta-rs as the judge of what is a Delta table."""

import os
import shutil
import time
from dataclasses import replace

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger import Change, Conflict, Ledger, checkpoint, table
from fleetmeter_warehouse.ledger.log import read_checkpoint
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


def test_positions_and_replaced_files_outlast_the_entries_that_named_them(books, tmp_path, monkeypatch):
    books.ledger.commit(books.snapshot(), Change(positions={"quiet": 2**40}, checksums={"quiet": 2**32}))
    books.store(call(output_tokens=1))
    monkeypatch.setattr(checkpoint, "SHORT_LIFE_MS", 0)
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
    real_create, other = books.ledger.storage.create, Ledger(books.settings)

    def overtaken(*arguments):
        other.commit(other.snapshot(), Change(positions={"first": 1}))
        return real_create(*arguments)

    monkeypatch.setattr(books.ledger.storage, "create", overtaken)
    with pytest.raises(Conflict):
        books.ledger.commit(books.snapshot(), Change(positions={"second": 1}))
    assert (books.snapshot().position("first"), books.snapshot().position("second")) == (1, None)


def test_a_commit_that_landed_counts_even_if_its_answer_was_lost(books, monkeypatch):
    real_create = books.ledger.storage.create
    monkeypatch.setattr(books.ledger.storage, "create", lambda *entry: real_create(*entry) and real_create(*entry))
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


def test_a_log_that_is_gone_is_named_in_one_line(books, tmp_path):
    (tmp_path / "ledger/_delta_log").rename(tmp_path / "gone")
    with pytest.raises(FleetmeterError, match="There is no ledger in"):
        books.snapshot()


def test_a_writer_that_froze_until_its_part_of_the_log_was_gone_commits_nothing(books, tmp_path, monkeypatch):
    frozen = Ledger(books.settings)
    real_create = frozen.storage.create

    def create_much_later(*arguments):
        commit_up_to(books, 10)
        age(tmp_path.glob("ledger/_delta_log/*"))
        commit_up_to(books, 14)
        return real_create(*arguments)

    monkeypatch.setattr(frozen.storage, "create", create_much_later)
    with pytest.raises(Conflict):
        frozen.commit(frozen.snapshot(), Change(positions={"late": 1}))
    assert (frozen.snapshot().version, frozen.snapshot().position("late")) == (14, None)


def test_a_log_that_is_put_in_another_ones_place_is_read_from_its_start(books, tmp_path):
    books.store(call())
    other = Books(tmp_path / "other")
    commit_up_to(other, books.snapshot().version + 1)
    shutil.rmtree(tmp_path / "ledger")
    shutil.copytree(tmp_path / "other/ledger", tmp_path / "ledger")
    assert (books.snapshot().table_id, books.snapshot().files("call")) == (other.snapshot().table_id, [])


def test_delta_rs_and_the_ledger_read_each_others_checkpoints(books, tmp_path):
    def held(snapshot):
        return sorted(file.path for file in snapshot.all_files()), snapshot.position("busy")

    for number in range(4):
        books.store(call(output_tokens=1), price(per_million_output=number))
    commit_up_to(books, 10)
    age(tmp_path.glob("ledger/_delta_log/*"))
    commit_up_to(books, 16)
    assert logged_versions(tmp_path)[0] == 9
    delta = DeltaTable(books.ledger.storage.url)
    paths = sorted(pa.table(delta.get_add_actions())["path"].to_pylist())
    assert (paths, delta.transaction_version("busy")) == held(books.snapshot())
    assert pa.schema(delta.schema().to_arrow()).names == table.table_schema().names

    delta.create_checkpoint()
    commit_up_to(books, 17)
    assert Ledger(books.settings).snapshot().contents == books.snapshot().contents
    commit_up_to(books, 19)
    assert Ledger(books.settings).snapshot().contents == books.snapshot().contents


def test_a_checkpoint_keeps_tombstones_only_for_files_that_lived_long(books, tmp_path):
    books.store(call())
    [file] = books.snapshot().files("call")
    brief, lasting = replace(file, name="brief"), replace(file, name="lasting", written_at_ms=0)
    books.ledger.commit(books.snapshot(), Change([brief, lasting]))
    commit_up_to(books, 5)
    books.ledger.commit(books.snapshot(), Change(removed=[brief, lasting]))
    commit_up_to(books, 14)
    assert read_checkpoint(books.ledger.storage, 14).removes.field("path").to_pylist() == [lasting.path]
