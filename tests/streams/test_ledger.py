import json
import os
import shutil
import time
from datetime import date

import duckdb
import numpy as np
import pytest
from deltalake import DeltaTable

import fleetmeter
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.records import Chunk
from fleetmeter_streams import maintenance
from fleetmeter_streams.step import StalePosition
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_streams.verify import differences
from fleetmeter_transport.spool import SpoolWriter
from fleetmeter_warehouse import catalog_file
from fleetmeter_warehouse.catalog import connect, views
from fleetmeter_warehouse.columns import group_rows
from fleetmeter_warehouse.ledger import DataFile, checkpoint
from tests.support.books import Books, call, ndjson, price

pytestmark = pytest.mark.catalog


def open_catalog(folder):
    return duckdb.connect(folder / "fleetmeter.duckdb", read_only=True)


def test_every_view_works_when_empty_and_has_a_comment_on_each_column(books, tmp_path):
    books.step.publish()
    with open_catalog(tmp_path) as catalog:
        for name in views().keys() - {"snapshot", "audit"}:
            assert catalog.table(name).fetchall() == []
        assert catalog.sql("FROM duckdb_columns() WHERE NOT internal AND comment IS NULL").fetchall() == []
    assert {"calls", "node_speed", "throttles", "caps", "gpu_cost", "prices", "rejects"} <= views().keys()


def test_a_reader_keeps_its_snapshot_through_compaction_and_repricing(books, monkeypatch):
    books.store(call(output_tokens=10**6))
    with connect(books.snapshot()) as reader:
        books.store(call(output_tokens=10**6), price(per_million_output=1))
        monkeypatch.setattr(maintenance, "QUIET_MS", 0)
        books.step.settle()
        books.ledger.remove_old_files()
        assert reader.sql("SELECT count(*), sum(cost) FROM calls").fetchall() == [(1, 0)]
    assert [(file.rows, file.compacted) for file in books.snapshot().files("call")] == [(2, True)]


@pytest.mark.parametrize("name", ["o'brien's [copy] #1 é", "book?", "b*", "100%20{call}"])
def test_a_moved_folder_reads_its_own_files_whatever_its_name(books, tmp_path, tmp_path_factory, name):
    books.store(call())
    moved = tmp_path_factory.mktemp("elsewhere") / name
    # As a pattern, the name would match this copy too.
    shutil.copytree(tmp_path, moved.with_name("books"))
    shutil.move(tmp_path, moved)
    Books(moved).store(call())
    with open_catalog(moved) as catalog:
        assert catalog.sql("SELECT count(*) FROM calls").fetchall() == [(2,)]


def test_a_backslash_is_refused_only_where_duckdb_would_misread_it(tmp_path):
    assert Books(tmp_path / r"a\b").store(call()).stored == 1
    with pytest.raises(FleetmeterError, match="both a backslash"):
        Books(tmp_path / r"a\b?")


def test_reading_a_mistyped_folder_creates_nothing(tmp_path):
    with pytest.raises(FleetmeterError, match=r"no ledger in .*typo/ledger\. Check --data"):
        fleetmeter.connect(tmp_path / "typo")
    assert list(tmp_path.iterdir()) == []


def test_reading_before_the_first_commit_points_at_the_spool(tmp_path):
    with SpoolWriter(tmp_path / "spool") as spool:
        spool.append("gpu-1", ndjson(call()))
    with pytest.raises(FleetmeterError, match=r"no ledger .* `fleetmeter worker --drain` stores them"):
        fleetmeter.connect(tmp_path)


def test_a_slow_writer_never_puts_an_older_catalog_back(books, tmp_path, monkeypatch):
    real_swap, seen_by_readers = catalog_file._swap, []

    def swap_after_another_writer(*arguments):
        monkeypatch.undo()
        Books(tmp_path).store(call())
        swapped = real_swap(*arguments)
        with open_catalog(tmp_path) as catalog:
            seen_by_readers.extend(catalog.sql("SELECT count(*) FROM calls").fetchall())
        return swapped

    monkeypatch.setattr(catalog_file, "_swap", swap_after_another_writer)
    books.store(call())
    assert seen_by_readers == [(2,)]


def test_other_delta_readers_see_the_same_calls(books):
    books.store(call(input_tokens=7), price(per_million_input=10**6))
    table = DeltaTable(books.ledger.storage.url)
    rows = table.to_pyarrow_table(columns=["kind", "input_tokens", "cost"], engine="datafusion").to_pylist()
    assert [row for row in rows if row["kind"] == "call"] == [{"kind": "call", "input_tokens": 7, "cost": 7}]


def test_a_newer_format_is_refused_by_name(books, tmp_path):
    DeltaTable(books.ledger.storage.url).alter.set_table_properties(
        {"fleetmeter.format": "3"}, raise_if_not_exists=False
    )
    with pytest.raises(FleetmeterError, match="has format 3"):
        Books(tmp_path)
    with pytest.raises(FleetmeterError, match="has format 3"):
        books.store(call())


def test_a_commit_that_a_power_cut_left_empty_is_no_commit(books, tmp_path):
    first, second = (Chunk("log", n, n + 1, [ndjson(call())], [n]) for n in range(2))
    books.step.apply([first])
    books.step.apply([second])
    max((tmp_path / "ledger/_delta_log").glob("*.json")).write_bytes(b"")
    restarted = Books(tmp_path)
    restarted.step.publish()
    restarted.step.apply([second])
    assert restarted.value("SELECT count(*) FROM calls") == 2


def test_files_go_a_day_after_they_were_replaced_or_abandoned(books, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHORT_LIFE_MS", 0)
    books.store(call(output_tokens=1))
    [replaced] = books.snapshot().files("call")
    books.store(price(per_million_output=1))
    [live] = books.snapshot().files("call")
    [abandoned, *_] = rewrite_calls(books.ledger.store, books.ledger.store.read(live))
    two_days_ago = time.time() - 48 * 3600
    paths = [tmp_path / "ledger" / file.path for file in (live, replaced, abandoned)]
    for path in paths:
        os.utime(path, (two_days_ago, two_days_ago))

    books.ledger.remove_old_files()
    assert [path.exists() for path in paths] == [True, True, False]

    entry = max((tmp_path / "ledger/_delta_log").glob("*.json"))
    actions = [json.loads(line) for line in entry.read_text().splitlines()]
    for action in actions:
        action.get("remove", {})["deletionTimestamp"] = int(two_days_ago * 1000)
    entry.write_bytes(ndjson(*actions))
    books.ledger.remove_old_files()
    assert [path.exists() for path in paths] == [True, False, False]


def test_a_day_of_one_call_a_second_stays_in_few_files_and_ends_in_one():
    files, most, rewritten = [], 0, 0

    def compaction(now_ms):
        nonlocal rewritten
        for merged in list(maintenance.compactions_due(files, now_ms=now_ms)):
            rows = sum(file.rows for file in merged)
            files[:] = [
                *(set(files) - set(merged)),
                DataFile("call", date.min, f"packed-{now_ms}", rows, 0, now_ms, 0, 0),
            ]
            rewritten += rows

    for second in range(86_400):
        files.append(DataFile("call", date.min, f"batch-{second}", 1, 0, second * 1000, 0, 0))
        if second % 8 == 7:
            most = max(most, len(files))
            compaction(second * 1000)
    compaction(86_400_000 + maintenance.QUIET_MS)
    assert most < 50
    assert [file.rows for file in files] == [86_400]
    assert rewritten < 10 * 86_400


def test_the_ledger_on_s3(s3_server, tmp_path, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_server.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3_server.endpoint}/other-services")
    url = f"{s3_server.new_url()}/books #1 [100%25]"
    with pytest.raises(FleetmeterError, match="question mark"):
        Books(tmp_path, ledger={"url": f"{url}?"})
    one, other = (Books(tmp_path / name, ledger={"url": url}) for name in ("one", "other"))
    event = call(output_tokens=10**6)
    one.step.apply([Chunk("log", 0, 1, [ndjson(event)], [0])])
    with pytest.raises(StalePosition):
        other.step.apply([Chunk("log", 0, 1, [ndjson(call())], [0])])
    assert other.store(event, call(), price(per_million_output=2)).repeated == 1
    monkeypatch.setattr(maintenance, "QUIET_MS", 0)
    one.step.settle()
    assert other.rows("SELECT count(*), sum(cost) FROM calls") == [(2, 2)]
    assert list(differences(other.snapshot())) == []
    assert not list(tmp_path.rglob("*.parquet"))


def test_rows_are_grouped_rightly_when_their_keys_together_pass_64_bits():
    distinct = np.random.default_rng(1).integers(10**6, size=(7, 2_000))
    keys = np.concatenate([distinct, distinct[:, ::-1]], axis=1)
    groups = group_rows(*keys)
    assert groups.first_rows.tolist() == list(range(2_000))
    assert groups.of_row.tolist() == [*range(2_000), *reversed(range(2_000))]
