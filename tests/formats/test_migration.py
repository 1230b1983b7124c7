"""Books that format 1 wrote say what they said then: before the migration, after it, and wherever it was killed."""

import csv
import json
import re
import signal
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable

from fleetmeter.cli import main
from fleetmeter.config import load_settings
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import policy_of
from fleetmeter_core.refusal import Refusal
from fleetmeter_streams import maintenance
from fleetmeter_streams.step import Step
from fleetmeter_warehouse.kinds import call as call_kind
from fleetmeter_warehouse.ledger import Change, Ledger
from fleetmeter_warehouse.ledger.migrations import STEPS
from fleetmeter_warehouse.ledger.storage import S3Storage
from fleetmeter_warehouse.schema import Kind
from tests.formats.write_imported import IMPORT
from tests.support import processes
from tests.support.books import Books, call

# It dies as its Nth commit begins or as that ends.
KILLED_MIGRATION = """
import os, signal, sys
from fleetmeter.config import load_settings
from fleetmeter_streams.step import Step
from fleetmeter_warehouse.ledger import table

moments = iter(range(int(sys.argv[1]), -1, -1))

def dying(function):
    def run(*arguments):
        if not next(moments):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return run

table.Ledger.append, table._checkpoint_interval = dying(table.Ledger.append), dying(table._checkpoint_interval)
Step(load_settings())
"""


@pytest.fixture
def old(tmp_path, monkeypatch):
    """The working folder, with no settings."""
    with tarfile.open(Path(__file__).with_name("format-1-imported.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(command, exit_code=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout if exit_code == 0 else result.stderr


def assert_whole():
    said = json.loads(Path("said.json").read_text())
    for command, then in said["reports"].items():
        # `gpus` has gained the cards' readings, of which these books have none.
        now = re.sub(r',\s*"(measured_utilization|unmetered_gpu_seconds|kwh\w*)":\s*null', "", run(command))
        if command in ("export --month 2026-12", "prices list --format csv"):
            # An open month has gained the amount due, and a price further rates, in columns after those that they had.
            old_rows, rows = (list(csv.reader(text.splitlines())) for text in (then, now))
            assert [row[: len(old_rows[0])] for row in rows] == old_rows
        else:
            assert now == then
    assert "correction" not in run("export --month 2026-12")
    policy = policy_of(Ledger(load_settings()).snapshot())
    assert policy.holder({b"x-api-key": said["keys"]["kept"].encode()}).tenant == "a"
    with pytest.raises(Refusal):
        policy.holder({b"x-api-key": said["keys"]["revoked"].encode()})
    run("verify")


def stored_format():
    return Ledger(load_settings()).snapshot().metadata.configuration["fleetmeter.format"]


@pytest.mark.catalog
def test_reading_writes_nothing_to_the_ledger(old):
    before = {path: path.stat().st_mtime_ns for path in (old / "fleetmeter-data/ledger").rglob("*")}
    assert_whole()
    assert json.loads(run("usage --by user,tag.project --format json"))[0]["calls"] == 5
    assert "digest" not in run("audit")
    assert run(f"{IMPORT} --dry-run").startswith("5 rows: 0 would be stored, 5 repeated, 0 rejected.")
    assert {path: path.stat().st_mtime_ns for path in (old / "fleetmeter-data/ledger").rglob("*")} == before


def test_the_same_import_again_migrates_and_adds_nothing(old):
    assert run(IMPORT).startswith("5 rows: 0 stored, 5 repeated, 0 rejected.")
    assert stored_format() == "2"
    assert not Ledger(load_settings()).snapshot().files("gpu_share")
    assert not (old / "fleetmeter-data/billing.json").exists()
    assert_whole()
    assert json.loads(run("billing show --format json"))[0]["timezone"] == "Europe/Berlin"
    prices = [json.loads(row["before"] or "{}") for row in json.loads(run("audit --type price --format json"))]
    assert [price.get("per_million_input") for price in prices] == [None, "2"]


def test_a_month_closed_with_equal_shares_keeps_them_when_it_is_corrected(old):
    books, of_b = Books(old / "fleetmeter-data"), "SELECT sum(gpu_seconds) FROM gpu_cost WHERE tenant = 'b'"
    run("rebuild")
    assert books.value(of_b) == 1200
    assert "correction" not in run("export --month 2026-12")
    times = {"sent_at": "2026-11-10T10:30:00Z", "ended_at": "2026-11-10T10:45:00Z"}
    books.store(call(tenant="c", input_tokens=1, output_tokens=1, **times))
    assert books.value(of_b) == 750


@pytest.mark.catalog
def test_old_and_new_files_are_read_compacted_and_rebuilt_together(old, monkeypatch):
    books = Books(old / "fleetmeter-data")
    books.store(call(tenant="b", ended_at="2026-12-02T09:30:00Z", user="dee", tags={"project": "atlas"}))
    by_label = "SELECT user, tags['project'], count(*) FROM calls GROUP BY ALL ORDER BY ALL"

    def assert_labelled():
        expected = [("dee", "atlas", 1), (None, None, 5)]
        with duckdb.connect("fleetmeter-data/fleetmeter.duckdb", read_only=True) as plain:
            assert plain.sql(by_label).fetchall() == expected
        rows = json.loads(run("usage --by user,tag.project --format json"))
        assert [(row["user"], row["tag.project"], row["calls"]) for row in rows] == expected
        delta = DeltaTable("fleetmeter-data/ledger").to_pyarrow_table(
            columns=["kind", "user", "tags"], engine="datafusion"
        )
        labelled = [row for row in delta.to_pylist() if row["user"]]
        assert labelled == [{"kind": "call", "user": "dee", "tags": [("project", "atlas")]}]
        assert "correction" not in run("export --month 2026-12")
        run("verify")

    assert_labelled()
    monkeypatch.setattr(maintenance, "QUIET_MS", 0)
    books.step.settle()
    assert_labelled()
    run("rebuild")
    assert_labelled()
    assert run(IMPORT).startswith("5 rows: 0 stored, 5 repeated, 0 rejected.")


# The steps are the same in both places, so S3, where each check takes seconds, gets only a kill between two of them.
@pytest.mark.parametrize(("place", "moment"), [*(("disk", moment) for moment in range(2 * len(STEPS))), ("s3", 3)])
def test_a_kill_at_any_step_leaves_whole_books_and_the_next_start_goes_on(old, request, monkeypatch, place, moment):
    if place == "s3":
        server = request.getfixturevalue("s3_server")
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        storage = S3Storage(server.new_url())
        for path in filter(Path.is_file, (ledger := old / "fleetmeter-data/ledger").rglob("*")):
            storage.write(str(path.relative_to(ledger)), path.read_bytes())
        (old / "fleetmeter.toml").write_text(f"ledger.url = '{storage.url}'")
    killed = processes.run(sys.executable, "-c", KILLED_MIGRATION, moment, cwd=old, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert_whole()
    assert run(IMPORT).startswith("5 rows: 0 stored, 5 repeated, 0 rejected.")
    assert stored_format() == "2"
    assert_whole()


def test_processes_that_start_together_migrate_once(old):
    version = Ledger(load_settings()).snapshot().version
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Step, [load_settings()] * 4))
    assert Ledger(load_settings()).snapshot().version == version + len(STEPS)
    assert_whole()


def test_settings_that_disagree_with_the_old_books_migrate_nothing(old):
    (old / "fleetmeter.toml").write_text("billing.timezone = 'America/New_York'")
    assert "but the books have 'Europe/Berlin'" in run("key create --role admin", 1)
    assert stored_format() == "1"
    assert_whole()


def test_a_migrated_ledger_lists_a_file_without_a_day_which_stops_a_running_worker_of_format_1(old):
    Step(load_settings())
    files = pa.table(DeltaTable("fleetmeter-data/ledger").get_add_actions(flatten=True))
    assert files["partition.day"].null_count == 1


def test_a_column_of_a_later_release_is_never_dropped_by_rewriting_its_file(tmp_path, monkeypatch):
    books = Books(tmp_path)
    books.store(call())
    snapshot = books.snapshot()
    [file] = snapshot.files("call")
    rows = snapshot.store.read(file).append_column("moon_phase", pa.array(["full"]))
    wider = Kind("call", call_kind.KIND.schema.append(pa.field("moon_phase", pa.string())), "ended_at")
    later = snapshot.store.write_file(wider, file.day, "batch-1.later.parquet", rows)
    books.ledger.commit(snapshot, Change([later], snapshot.with_summaries(file)))
    assert books.value("SELECT count(*) FROM calls") == 1
    monkeypatch.setattr(maintenance, "QUIET_MS", 0)
    with pytest.raises(FleetmeterError, match="would lose its column moon_phase"):
        books.step.settle()
