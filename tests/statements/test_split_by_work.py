"""Busy time goes to the tenant who caused it, judged by a server that knows."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import duckdb
import pytest

from fleetmeter_streams import gpu_split
from fleetmeter_streams.embedded import run_embedded
from fleetmeter_streams.verify import differences
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from fleetmeter_warehouse.gpu import stored
from fleetmeter_warehouse.gpu.stored import Split
from fleetmeter_warehouse.kinds import gpu_split as split_kind
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.gpu_cost import gpu_cost
from tests.support.batching import START, Request, events_of, mix, serve, true_seconds
from tests.support.books import Books, call, ndjson, timing
from tests.support.processes import DEADLINE_S, wait_until
from tests.support.statements import compact_each, node_cost, ran, reader_of, rows_of, two_tenants

COST = node_cost("2026-10-01T00:00", "2026-10-02T00:00", "3.60")
EVERYTHING = "SELECT * FROM gpu_cost ORDER BY ALL"


def seconds_of(books, *events):
    assert not books.store(COST, *events).rejects
    return dict(books.rows("SELECT tenant, sum(gpu_seconds)::DOUBLE FROM gpu_cost WHERE tenant NOT NULL GROUP BY 1"))


def misplaced(found, truth):
    return sum(abs(found[tenant] - truth[tenant]) for tenant in truth) / 2 / sum(truth.values())


def plain(books, query):
    with duckdb.connect(books.settings.data_dir / "fleetmeter.duckdb", read_only=True) as connection:
        return connection.sql(query).fetchall()


def unstreamed(*tenants):
    return lambda event, measured: measured.clear() if event["tenant"] in tenants else None


def hits_only_inferred(event, measured):
    measured["inferred_cached_tokens"] = event.pop("cached_tokens")


def chat_hangs_up(event, measured):
    if event["tenant"] == "chat":
        event.update(outcome="cancelled", output_tokens=None)


def chat_reads_slowly(event, measured):
    if event["tenant"] == "chat":
        event["ended_at"] += timedelta(seconds=20)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(unstreamed(), id="streams"),
        *(pytest.param(unstreamed(tenant), id=f"{tenant} does not stream") for tenant in ("search", "chat", "agent")),
        pytest.param(unstreamed("search", "chat", "agent"), id="nobody streams"),
        *(hits_only_inferred, chat_hangs_up, chat_reads_slowly),
    ],
)
def test_at_most_a_twentieth_goes_to_the_wrong_tenant(books, change):
    requests = serve(mix(random.Random(1)))
    assert misplaced(seconds_of(books, *events_of(requests, change)), true_seconds(requests)) < 0.05


def test_with_no_token_counts_the_same_calls_share_equally_and_far_worse(books):
    requests = serve(mix(random.Random(1)))
    events = events_of(requests, lambda event, _: event.update(input_tokens=None, cached_tokens=None))
    assert misplaced(seconds_of(books, *events), true_seconds(requests)) > 0.15
    assert books.value("SELECT bool_and(equal_gpu_seconds = gpu_seconds) FROM call_gpu_cost")


@pytest.mark.parametrize("seed", range(3))
def test_few_calls(books, seed):
    requests = serve(mix(random.Random(seed), seconds=4))
    assert misplaced(seconds_of(books, *events_of(requests)), true_seconds(requests)) < 0.05


def test_embeddings_of_another_model_on_the_same_gpu(books):
    chance, named = random.Random(2), {"model": "embedder", "operation": "embeddings"}
    embeddings = [Request("index", chance.uniform(0, 120), chance.randint(500, 2000), 0, 0, named) for _ in range(300)]
    requests = serve([*mix(chance), *embeddings])
    assert misplaced(seconds_of(books, *events_of(requests, unstreamed("index"))), true_seconds(requests)) < 0.05


def test_a_node_that_slows_down(books):
    chance = random.Random(3)
    later = [request for request in mix(chance, from_s=600) if chance.random() < 0.5]
    requests = serve([*mix(chance), *later], lambda _, now_s: 1 if now_s < 500 else 2)
    assert misplaced(seconds_of(books, *events_of(requests)), true_seconds(requests)) < 0.05


def test_a_prompt_that_the_server_says_was_slow_costs_what_it_took(books):
    def timed_by_server(event, measured):
        request = by_time[event["sent_at"]]
        measured.update(source="server", prompt_ms=1000 * (request.first_s - request.taken_up_s))

    requests = serve(
        [request for request in mix(random.Random(6)) if request.tenant != "agent" or request.at_s % 2 < 1],
        lambda request, _: 6 if request.tenant == "agent" and not request.written else 1,
    )
    by_time = {START + timedelta(seconds=request.at_s): request for request in requests}
    found, truth = seconds_of(books, *events_of(requests, timed_by_server)), true_seconds(requests)
    assert found["agent"] == pytest.approx(truth["agent"], rel=0.15)


def test_a_reader_who_pauses_pays_what_a_quick_one_does(books):
    def reply(tenant, at_s, seconds):
        sent_at = START + timedelta(seconds=at_s)
        times = {"sent_at": sent_at, "ended_at": sent_at + timedelta(seconds=seconds)}
        event = call(tenant=tenant, input_tokens=50, output_tokens=900, **times)
        return event, timing(event, first_token_ms=100, prompt_ms=90, decode_ms=1100, source="server")

    assert seconds_of(books, *reply("quick", 0, 1.2), *reply("slow", 60, 11.2)) == {"quick": 1.2, "slow": 1.2}


@pytest.mark.parametrize(("status", "seconds"), [(500, {}), (200, {}), (400, {"a": 60})])
def test_a_servers_own_failure_is_not_the_tenants(books, status, seconds):
    failed = ran("a", "2026-10-01T10:00", "2026-10-01T10:01", outcome="error", status=status)
    assert seconds_of(books, failed) == seconds


def test_a_tenant_who_is_alone_pays_for_exactly_the_busy_time(books):
    alone = [Request("a", at_s, 1000 + at_s, 50 + at_s % 7) for at_s in range(0, 2000, 97)]
    crowd = mix(random.Random(4), seconds=20, from_s=2100)
    serve([*alone, *crowd])
    found = seconds_of(books, *events_of([*alone, *crowd]))
    assert found["a"] == pytest.approx(sum(request.ended_s - request.at_s for request in alone), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.catalog
def test_the_bill_is_met_whatever_the_order_the_files_and_who_made_the_split(tmp_path, seed, monkeypatch):
    chance = random.Random(seed)
    # Across an hour's end, and a change of rate that falls on no quarter hour.
    events = events_of(serve(mix(chance, seconds=40, from_s=3580)))
    costs = [COST, node_cost("2026-10-01T00:00", "2026-10-02T00:00", "7.20") | {"valid_from": "2026-10-01T11:00:10Z"}]
    at_once, shuffled = Books(tmp_path / "1"), Books(tmp_path / "2")
    at_once.store(*costs, *events)
    rows = at_once.rows(EVERYTHING)
    bill = Decimal(11 * 3600 + 10) / 1000 + Decimal(13 * 3600 - 10) / 500
    assert (sum(row[-1] for row in rows), sum(row[-2] for row in rows)) == (bill, 86_400)
    by_call = at_once.value("SELECT sum(cost) FROM call_gpu_cost")
    assert abs(by_call - sum(row[-1] for row in rows if row[2])) < Decimal("1e-9")

    monkeypatch.setattr(stored, "DAY_ROWS_MAX", [10**6, 1][seed % 2])
    pairs = chance.sample(list(zip(events[::2], events[1::2], strict=True)), len(events) // 2)
    for part in range(3):
        shuffled.store(*costs[:part], *(event for pair in pairs[part::3] for event in pair))
        compact_each(shuffled)
        shuffled.step.settle()
    assert Split(shuffled.snapshot()).is_stored
    assert shuffled.rows(EVERYTHING) == plain(shuffled, EVERYTHING) == rows
    assert rows_of(shuffled, "2026-10") == rows_of(at_once, "2026-10")


def test_a_range_that_ends_among_calls_has_exactly_its_own_time(books):
    books.store(COST, *events_of(serve(mix(random.Random(5)))))
    period = Selection(TimeRange(START + timedelta(seconds=30), START + timedelta(seconds=50)))
    found = []
    for _ in range(2):
        with reader_of(books) as reader:
            found += gpu_cost(reader, period, []).to_pylist()
        books.step.settle()
    assert found[0] == found[1]
    assert found[0]["gpu_seconds"] + found[0]["idle_gpu_seconds"] == 20 and found[0]["utilization"] > 0.9


@pytest.mark.catalog
def test_plain_duckdb_leaves_out_a_day_that_is_not_split_and_then_follows_the_worker(books, monkeypatch):
    cost, first, late = two_tenants()
    books.store(cost, first)
    assert plain(books, "SELECT gpu_days_pending, (SELECT count(*) FROM gpu_cost) FROM snapshot") == [(1, 0)]
    books.step.tend()
    costs = "SELECT cost FROM gpu_cost ORDER BY tenant"
    assert plain(books, costs) == [(Decimal("2.20"),), (Decimal("6.60"),)]
    books.store(late)
    assert not gpu_split.refresh_split(books.ledger)
    monkeypatch.setattr(gpu_split, "REFRESH_INTERVAL_MS", 0)
    assert gpu_split.refresh_split(books.ledger) and not gpu_split.refresh_split(books.ledger)
    books.step.publish()
    assert plain(books, costs) == [(Decimal("1.65"),), (Decimal("1.65"),), (Decimal("5.50"),)]


def test_a_slow_split_holds_up_no_call_and_its_failure_stops_the_worker(books, monkeypatch):
    cost, first, late = two_tenants()
    books.store(cost, first)
    began, may_end, stop = threading.Event(), threading.Event(), threading.Event()

    def slow_write(stretch):
        began.set()
        may_end.wait(DEADLINE_S)
        raise OSError("No space left")

    monkeypatch.setattr(stored.Stretch, "write", slow_write)
    spool_dir = books.settings.spool_dir
    with ThreadPoolExecutor() as threads, SpoolWriter(spool_dir) as spool:
        worker = threads.submit(run_embedded, books.step, lambda: spool_partitions(spool_dir), stop)
        try:
            assert began.wait(DEADLINE_S)
            spool.append("gpu-1", ndjson(late))
            wait_until(lambda: books.value("SELECT count(*) FROM calls") == 2, "the call", timeout_s=DEADLINE_S / 3)
            may_end.set()
            assert str(worker.exception(DEADLINE_S)) == "No space left"
        finally:
            may_end.set()
            stop.set()


@pytest.mark.catalog
def test_two_workers_that_split_at_once_count_each_call_once(books, monkeypatch):
    books.store(*two_tenants())
    write = stored.Stretch.write

    def overtaken(stretch):
        monkeypatch.setattr(stored.Stretch, "write", write)
        assert gpu_split.refresh_split(books.ledger)
        return write(stretch)

    monkeypatch.setattr(stored.Stretch, "write", overtaken)
    books.step.settle()
    assert plain(books, "SELECT sum(gpu_seconds) FROM call_gpu_cost") == [(2700,)]


def test_verify_finds_a_stored_split_that_is_wrong_and_rebuild_mends_it(cli):
    cli.books.store(*two_tenants())
    cli.books.step.settle()
    snapshot = cli.books.snapshot()
    memory = cli.folder / "verified"
    assert not list(differences(snapshot, memory=memory))
    [file] = snapshot.files("gpu_split")
    rows = snapshot.store.read(file)
    place = rows.column_names.index("picoseconds")
    snapshot.store.write_file(split_kind.KIND, file.day, file.name, rows.set_column(place, "picoseconds", [[1] * 4]))
    [difference] = differences(snapshot, memory=memory)
    assert "gpu_split.picoseconds differs" in difference
    cli("rebuild")
    assert not list(differences(cli.books.snapshot()))


def test_a_share_is_explained_by_its_work_and_the_servers_own_rates(cli):
    requests = serve(mix(random.Random(1)))
    cli.books.store(COST, *events_of(requests), ran("old", "2026-10-01T12:00", "2026-10-01T12:01"))
    rows = {row["tenant"]: row for row in cli.rows("gpus --explain")}
    search, chat, old = rows["search"], rows["chat"], rows["old"]
    assert search["prompt_gpu_seconds"] > 5 * search["decode_gpu_seconds"]
    assert chat["decode_gpu_seconds"] > 5 * chat["prompt_gpu_seconds"]
    assert (chat["ms_per_step"], chat["ms_per_prompt_token"]) == pytest.approx((10, 0.04), rel=0.15)
    assert (old["equal_gpu_seconds"], old["equal_share_calls"], old["ms_per_step"]) == (60, 1, None)
    billed = {row["tenant"]: float(row["gpu_seconds"]) for row in cli.rows("gpus --by tenant")}
    assert {tenant: row["gpu_seconds"] for tenant, row in rows.items()} == pytest.approx(billed, abs=1e-5)
    assert "equal share" in cli("gpus --explain --tenant chat --by day,user")
