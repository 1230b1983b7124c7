import gzip
import os
import signal
import socket

import httpx
import pytest

from fleetmeter_api.record_keys import keyed_records
from fleetmeter_core.records import RECORD_BYTES_MAX
from fleetmeter_transport.spool import SpoolWriter, spool_bytes
from tests.query.fleet import client_of, command, get
from tests.support.books import Books, call, ndjson, price, timing
from tests.support.processes import fleetmeter, fleetmeter_daemon, free_port


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_events_are_on_disk_before_the_answer_and_count_once(books, monkeypatch, encoding):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.append(os.fstat(fd).st_size)))
    body = ndjson(call(), b"{oops", call()).rstrip()
    with client_of(books) as api:
        for _ in range(2):
            content = gzip.compress(body) if encoding == "gzip" else body
            answer = api.post("/v1/events", content=content, headers={"Content-Encoding": encoding})
            assert (answer.status_code, answer.json()) == (202, {"lines": 3})
            assert spool_bytes(books.settings.spool_dir) in synced
        command(books, "worker", "--drain")
        assert get(api, "usage")["total"]["calls"] == 2
    assert all(origin.endswith("line 2") for _, origin, _ in books.rejects())
    assert books.rejects()


@pytest.mark.parametrize(
    ("make_body", "encoding", "status"),
    [
        pytest.param(lambda: b"x" * (RECORD_BYTES_MAX + 1), "identity", 413, id="too long"),
        pytest.param(lambda: iter([b"x" * RECORD_BYTES_MAX, b"x"]), "identity", 413, id="too long, in chunks"),
        pytest.param(lambda: gzip.compress(b"x" * (RECORD_BYTES_MAX + 1)), "gzip", 413, id="too long once unpacked"),
        pytest.param(lambda: gzip.compress(ndjson(call()))[:-5], "gzip", 400, id="cut short"),
        pytest.param(lambda: b"{}", "br", 415, id="an unknown encoding"),
    ],
)
def test_a_refused_body_leaves_nothing(api, fleet, make_body, encoding, status):
    assert api.post("/v1/events", content=make_body(), headers={"Content-Encoding": encoding}).status_code == status
    assert spool_bytes(fleet.settings.spool_dir) == 0


def test_a_full_disk_tells_the_sender_to_try_again(books, monkeypatch):
    monkeypatch.setattr(SpoolWriter, "has_room", lambda self: False)
    with client_of(books) as api:
        answer = api.post("/v1/events", content=ndjson(call()))
    assert (answer.status_code, "nearly full" in answer.text) == (503, True)


def test_lines_are_keyed_by_what_their_calls_compete_for():
    local, remote, other = call(), call(credential="openai-1"), call(node="gpu-2")
    body = ndjson(timing(other), local, remote, timing(local), price(), b"{oops", other, timing(remote))
    assert dict(keyed_records(body)) == {
        "gpu-1": ndjson(local, timing(local)),
        "openai-1": ndjson(remote, timing(remote)),
        "gpu-2": ndjson(other, timing(other)),
        "control": ndjson(price()),
        "http": b"{oops\n",
    }


def test_the_api_ships_its_events_to_kafka_before_it_stops(tmp_path, kafka_broker):
    config = f"[kafka]\nservers = '{kafka_broker.address}'\ntopic = '{kafka_broker.new_topic_name()}'\npartitions = 2"
    (tmp_path / "fleetmeter.toml").write_text(config)
    port, made = free_port(), call()
    with fleetmeter_daemon("api", "--port", port, "--data", "sender", cwd=tmp_path) as api:
        api.wait_for_port(port)
        body = ndjson(made, call(node="gpu-2"), timing(made, queued_ms=7))
        httpx.post(f"http://127.0.0.1:{port}/v1/events", content=body, timeout=60).raise_for_status()
        assert api.stop(signal.SIGTERM) == 0
    fleetmeter("worker", "--drain", "--data", "receiver", cwd=tmp_path)
    assert Books(tmp_path / "receiver").rows("SELECT count(*), sum(queued_ms) FROM calls") == [(2, 7)]


def test_a_taken_port_gets_one_line(books):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = command(books, "api", "--port", str(port))
    assert done.stderr == f"Error: The API cannot listen on 127.0.0.1:{port}: Address already in use.\n"
