"""A log that a power cut has torn, and an S3 store that cannot be trusted."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_streams.verify import differences
from fleetmeter_warehouse.ledger import Change, table, torn
from fleetmeter_warehouse.ledger.log import list_log
from tests.support.books import Books
from tests.support.spools import serve, store

TEARS = {
    "half": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "zeros": lambda content: content[:20].ljust(len(content), b"\0"),
    "between lines": lambda content: content[: max(content.rstrip().rfind(b"\n"), 0)],
}


@pytest.fixture
def books(tmp_path, monkeypatch):
    """With checkpoints at versions 4, 9, 14 and so on."""
    monkeypatch.setitem(table._PROPERTIES, "delta.checkpointInterval", "5")
    return Books(tmp_path)


def log_file(books, name):
    return books.settings.data_dir / "ledger/_delta_log" / name


def commit_up_to(books, version):
    while (snapshot := books.snapshot()).version < version:
        books.ledger.commit(snapshot, Change(positions={"busy": snapshot.version}))


@pytest.mark.parametrize("tear", TEARS)
@pytest.mark.parametrize(
    "names",
    [[f"{9:020}.json"], [f"{9:020}.checkpoint.parquet"], ["_last_checkpoint"]],
    ids=["entry", "checkpoint", "note"],
)
def test_a_torn_file_mends_itself(books, tmp_path, caplog, names, tear):
    commit_up_to(books, 8)
    serve(books, 10)
    assert (store(books), books.snapshot().version) == (10, 9)
    for path in (log_file(books, name) for name in names):
        path.write_bytes(TEARS[tear](path.read_bytes()))
    with ThreadPoolExecutor() as threads:
        restarted, _ = threads.map(Books, [tmp_path] * 2)
    assert caplog.text.count(f"{names[0]}, which was only half written") == 1
    assert (store(restarted), list(differences(restarted.snapshot()))) == (10, [])


def test_a_start_survives_another_process_removing_the_torn_entry_first(books, tmp_path, monkeypatch):
    def list_and_lose_the_race(storage):
        listing = list_log(storage)
        path.unlink(missing_ok=True)
        return listing

    commit_up_to(books, 6)
    (path := log_file(books, f"{7:020}.json")).write_bytes(b'{"commitInfo":{"times')
    monkeypatch.setattr(torn, "list_log", list_and_lose_the_race)
    assert Books(tmp_path).snapshot().version == 6


def test_damage_that_later_commits_build_on_is_named_and_left(books, tmp_path):
    commit_up_to(books, 7)
    (path := log_file(books, f"{6:020}.json")).write_bytes(b'{"commitInfo":{"times')
    with pytest.raises(FleetmeterError, match=f"{path} is damaged"):
        Books(tmp_path)
    assert log_file(books, f"{7:020}.json").exists()


def test_an_s3_store_that_ignores_conditional_writes_is_refused(s3, tmp_path, monkeypatch):
    class Careless(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(http.client.OK)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", "0")
            self.end_headers()

    for _ in range(2):
        Books(tmp_path, ledger={"url": "s3://fleetmeter/careful"})
    with ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(FleetmeterError, match="ignores conditional writes"):
                Books(tmp_path, ledger={"url": "s3://fleetmeter/careless"})
        finally:
            server.shutdown()
