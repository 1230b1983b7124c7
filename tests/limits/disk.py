"""A disk that is really full. Once there is room again, the books must hold all that was accepted, once."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from fleetmeter_transport.spool import SpoolWriter
from tests.limits.bench import KIB, MIB, ask, trial
from tests.limits.files import long_csv
from tests.limits.proxy import PATH, proxy_before
from tests.support.books import Books, call, ndjson
from tests.support.processes import free_port, wait_until
from tests.support.proxies import CHAT, chat_reply


@contextlib.contextmanager
def filled(bench, free_bytes=0):
    ballast = bench.folder / "ballast"
    ballast.write_bytes(bytes(shutil.disk_usage(bench.folder).free - free_bytes))
    try:
        yield
    finally:
        ballast.unlink()


def books(bench):
    bench.run("worker", "--drain")
    bench.run("verify")
    return f"{bench.call_count():,} calls"


@trial("proxy with 33 MiB free", r"^\[200, 200, 200\]; 102 calls", free_bytes=33 * MIB)
@trial("proxy with 31 MiB free", r"^\[200, 503, 200\]; 101 calls", free_bytes=31 * MIB)
@trial("proxy with none", r"^\[200, 503, 200\]; 101 calls", free_bytes=0)
def proxy(bench, free_bytes):
    """100 calls end while the disk is full, one starts then, and one after."""
    bench.configure(pool={"units": 1200})
    question = json.dumps(CHAT).encode()
    with (
        proxy_before(bench, *[chat_reply(after=2)] * 100) as daemon,
        bench.capped(daemon),
        ThreadPoolExecutor(100) as threads,
    ):
        running = [threads.submit(ask, daemon, PATH, question) for _ in range(100)]
        wait_until(lambda: daemon.server.in_flight == 100, "the calls to start")
        with filled(bench, free_bytes):
            statuses = [*{each.result().status for each in running}, ask(daemon, PATH, question).status]
        daemon.wait_for_url(f"http://127.0.0.1:{daemon.port}/healthz")
        statuses.append(ask(daemon, PATH, question).status)
        daemon.stop()
    return f"{statuses}; {books(bench)}"


@trial("API", r"^503 .*full.*, report 200, then 202; 2 calls")
def api(bench):
    Books(bench.data_dir).store(call())
    body = ndjson(call())
    with bench.serving("api") as daemon, bench.capped(daemon):
        with filled(bench):
            refusal, report = ask(daemon, "/v1/events", body), ask(daemon, "/v1/usage")
        again = ask(daemon, "/v1/events", body)
    return f"{refusal}, report {report}, then {again}; {books(bench)}"


@trial("worker with none free", "^Error: .*space.*; 5,001 calls", command="worker --drain", free_bytes=0)
@trial("worker with 16 KiB free", "^Error: .*space.*; 5,001 calls", command="worker --drain", free_bytes=16 * KIB)
@trial("import", "^Error: .*space.*; 55,001 calls", command="import usage.csv", free_bytes=200 * KIB)
@trial("a price", "^Error: .*space.*; 5,001 calls", command="provider model local smol --per-second 1", free_bytes=0)
@trial(
    "a price, with room for its file only",
    "^Error: .*space.*; 5,001 calls",
    command="budget set --tenant a --limit 1",
    free_bytes=4 * KIB,
)
@trial("export", "Error: .*space", command="export --month 2026-12 --output out.xlsx", free_bytes=0)
@trial("usage", "acme", command="usage", free_bytes=0)
@trial("sql", "acme", command='sql FROM"calls"', free_bytes=0)
def commands(bench, command, free_bytes):
    Books(bench.data_dir).store(call())
    bench.spool(*(call() for _ in range(5000)))
    long_csv(50_000)(bench.folder / "usage.csv")
    with filled(bench, free_bytes):
        said = bench.command(*command.split())
    bench.run(*command.split())
    return f"{said}; {books(bench)}"


@trial("API that starts on it", "^Error: Cannot open the budget journal .*full")
def start(bench):
    Books(bench.data_dir).store(call())
    with filled(bench):
        return bench.command("api", "--port", free_port())


@trial("up", r"^5,001 calls")
def up(bench):
    """The worker meets the full disk with events waiting, and must go on by itself afterwards."""
    with bench.up(f"http://127.0.0.1:{free_port()}") as daemon, bench.capped(daemon):
        with SpoolWriter(bench.folder / "elsewhere") as spool:
            spool.append("gpu-1", ndjson(*(call() for _ in range(5001))))
        with filled(bench):
            spool.partition.rename(bench.settings.spool_dir / spool.partition.name)
            daemon.wait_for_output("No space left")
        daemon.wait_until(lambda: bench.call_count() > 5000, "the worker to catch up")
    return books(bench)
