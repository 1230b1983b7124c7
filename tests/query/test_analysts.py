"""The ways in that docs/analysts.md describes, and its queries."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import duckdb
import pytest

import fleetmeter
from fleetmeter_warehouse.catalog import views
from tests.query.fleet import client_of, command, compaction, events, get
from tests.support.books import Books, call, price, timing
from tests.support.processes import FLEETMETER, run
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached, conda_program

pytestmark = pytest.mark.catalog

OLD_DUCKDB = "1.4.5"
QUERIES = re.findall(r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/analysts.md").read_text(), re.DOTALL)
ANSWERS = [
    [["acme", 3, 1980, 0], ["globex", 2, 900, 1]],
    [["research", "atlas", 1800], [None, None, 1080]],
    [["acme", "2026-12-02", 1800, 180]],
    [["acme", "backfill", 1, 1800], ["acme", "chat", 2, 180]],
    [["smol", 25]],
    [["globex", "cancelled", 1, 900]],
    [["smol", "gpu-2", 80], ["smol", "gpu-1", 40]],
    [["acme", 50, 2500], ["globex", 100, 100]],
    [[10, 2, 1000], [15, 1, 0]],
    [["gpu-1", 40, 94.5]],
    [["cloud-1", "2026-12-01", 2]],
]
PLAIN_DUCKDB = """
import duckdb, json, sys
db = duckdb.connect(sys.argv[1], read_only=True)
db.execute("SET TimeZone = 'UTC'")
answers = [db.sql(query).fetchall() for query in json.load(sys.stdin)]
print(json.dumps([duckdb.__version__, answers], default=lambda v: str(v) if hasattr(v, "day") else float(v)))
"""


@pytest.fixture(scope="module")
def worked_example(tmp_path_factory):
    """A second costs 1, and gpu-1 costs 4 an hour for ten hours, of which calls take 33 minutes."""

    def timed(sent, ended, figures, **fields):
        made = call(sent_at=f"2026-12-{sent}:00Z", ended_at=f"2026-12-{ended}:00Z", **fields)
        return made, timing(made, **figures)

    def throttle(id, **fields):
        where = {"node": "gpu-1", "provider": "cloud", "credential": "cloud-1", "ended_at": "2026-12-01T10:00:00Z"}
        return {"type": "throttle", "id": id, "status": 429, **where, **fields}

    def node_cost(since, until):
        dates = {"valid_from": f"2026-12-{since}:00:00Z", "valid_until": f"2026-12-{until}:00:00Z"}
        return {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": "4", **dates}

    books = Books(tmp_path_factory.mktemp("example") / "data")
    books.store(
        price(per_second="1"),
        {"type": "cost_center", "tenant": "acme", "cost_center": "research", "valid_from": "2026-12-02T00:00:00Z"},
        node_cost("01T08", "01T13"),
        node_cost("02T08", "02T13"),
        *timed(
            "01T10:00",
            "01T10:01",
            {"queued_ms": 0, "first_token_ms": 200, "decode_tps": 30},
            job="chat",
            input_tokens=100,
            cached_tokens=50,
        ),
        *timed(
            "01T10:10",
            "01T10:12",
            {"queued_ms": 2000, "first_token_ms": 500, "decode_tps": 50},
            job="chat",
            input_tokens=100,
            cached_tokens=0,
        ),
        *timed("02T11:00", "02T11:30", {}, job="backfill", tags={"project": "atlas"}, input_tokens=900),
        *timed(
            "01T15:00",
            "01T15:15",
            {"queued_ms": 0, "first_token_ms": 100, "decode_tps": 80},
            tenant="globex",
            node="gpu-2",
            outcome="cancelled",
        ),
        call(tenant="globex", provider="cloud", model="unpriced", ended_at="2026-12-01T20:00:00Z"),
        throttle("t1"),
        throttle("t2"),
        throttle("t3", out_of_money=True),
    )
    books.step.settle()
    return books


def old_python():
    def install(folder):
        # DuckDB 1.x has no build for the Python that runs the tests.
        run(conda_program("python"), "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", f"duckdb=={OLD_DUCKDB}", "pytz", timeout_s=DOWNLOAD_TIMEOUT_S)

    return cached(f"duckdb-{OLD_DUCKDB}", install) / "bin/python"


@pytest.mark.parametrize("version", [duckdb.__version__, OLD_DUCKDB])
def test_plain_duckdb_in_another_folder_answers_the_questions(worked_example, tmp_path, version):
    python = old_python() if version == OLD_DUCKDB else sys.executable
    catalog = worked_example.settings.data_dir / "fleetmeter.duckdb"
    every_view = [f"FROM {name}" for name in views()]
    output = run(python, "-c", PLAIN_DUCKDB, catalog, cwd=tmp_path, input=json.dumps(QUERIES + every_view)).stdout
    found_version, found = json.loads(output)
    assert (found_version, found[: len(QUERIES)]) == (version, ANSWERS)


@pytest.mark.parametrize("way", ["connect", "sql", "usage"])
def test_a_copied_folder_reads_the_copy(books, tmp_path, way):
    books.store(call())
    copy = shutil.copytree(books.settings.data_dir, tmp_path / "it's a [copy]")
    shutil.rmtree(books.settings.data_dir)
    if way == "connect":
        assert fleetmeter.connect(copy).sql("SELECT count(*) FROM calls").fetchall() == [(1,)]
    else:
        query = ["SELECT count(*) AS calls FROM calls"] * (way == "sql")
        assert json.loads(command(books, way, *query, "--data", str(copy), "--format", "json").stdout)[0]["calls"] == 1
    with duckdb.connect(copy / "fleetmeter.duckdb", read_only=True) as plain:
        assert plain.sql("SELECT count(id) FROM calls").fetchall() == [(1,)]


@pytest.mark.parametrize("arguments", [["usage"], ["sql", "SELECT count(id) AS calls FROM calls"]])
def test_a_read_only_copy_can_be_read(books, tmp_path, arguments):
    books.store(call())
    copy = shutil.move(books.settings.data_dir, tmp_path / "mounted")
    before = (copy / "fleetmeter.duckdb").read_bytes()
    run("chmod", "-R", "a-w", copy)
    # Permissions bind root only once it gives up its right to override them.
    as_anyone = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    done = run(*as_anyone, *FLEETMETER, *arguments, "--format", "json", "--data", copy, check=False)
    run("chmod", "-R", "u+w", copy)
    assert (done.stderr, json.loads(done.stdout)[0]["calls"]) == ("", 1)
    assert (copy / "fleetmeter.duckdb").read_bytes() == before


def test_a_connection_keeps_its_snapshot(books):
    books.store(call())
    opened = fleetmeter.connect(books.settings.data)
    books.store(call())
    compaction(books)
    assert opened.sql("SELECT count(id) FROM calls").fetchall() == [(1,)]
    assert fleetmeter.connect(books.settings.data).sql("SELECT count(id) FROM calls").fetchall() == [(2,)]


def test_reports_read_a_ledger_on_s3(s3_server, tmp_path, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    url = s3_server.new_url()
    books = Books(tmp_path / "data", ledger={"url": url})
    books.store(*events(3, 20))
    compaction(books)
    (config := tmp_path / "fleetmeter.toml").write_text(f"ledger.url = '{url}'")
    since = "2026-10-24T10:20:00Z"
    with fleetmeter.connect(books.settings.data, config=config) as db, client_of(books) as api:
        [(count,)] = db.sql(f"SELECT count(*) FROM calls WHERE ended_at >= '{since}'").fetchall()
        assert (
            get(api, "usage", since=since)["total"]["calls"] == len(get(api, "calls", since=since)["data"]) == count > 0
        )
