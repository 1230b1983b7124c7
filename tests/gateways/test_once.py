"""A call counts once, whoever saw it, and whatever batches and order their reports come in."""

import random
from datetime import timedelta
from decimal import Decimal

import pyarrow.compute as pc
import pytest
from msgspec.structs import replace

from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.registry import decode_event
from fleetmeter_core.events.traffic import CALL
from fleetmeter_core.policy import Holder
from fleetmeter_streams.decode import decode
from fleetmeter_streams.maintenance import Maintenance
from fleetmeter_streams.observed import amendment_for
from fleetmeter_streams.rebuild import rebuild
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_streams.verify import differences
from fleetmeter_warehouse.ledger import Change, Ledger
from tests.gateways.senders import litellm_entry, observed, reply_id, sdk_span, span, vllm_span
from tests.support.books import Books, call, ndjson, price

TRACE = {"traceId": "ab" * 16}
MIDNIGHT_S = 12 * 3600
CALLS = "SELECT * FROM calls ORDER BY ended_at, id"


def proxied(response_id=None, at="12:00:01.9", tokens=(100, 20), **fields):
    times = {"sent_at": f"2026-12-01T{at}Z", "ended_at": f"2026-12-01T{at}Z"}
    counts = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
    return call(model="qwen3-coder", response_id=response_id, upstream="vllm", **times | counts | fields)


def events_of(*entries):
    return [seen for entry in entries for seen in ([entry] if "type" in entry else observed(entry))]


def at(seconds, start=0.0, end=2.0):
    return {"start": seconds + start, "end": seconds + end}


def three_senders(number, seconds=0.0, **sdk):
    return [
        sdk_span(reply_id(number), **at(seconds) | sdk),
        litellm_entry(reply_id(number), **at(seconds, 0.05, 1.95)),
        vllm_span(reply_id(number), **at(seconds, 0.1, 1.9)),
    ]


def inferred_span(tokens, **options):
    counts = {"llm.token_count.prompt": tokens[0], "llm.token_count.completion": tokens[1]}
    return span({"openinference.span.kind": "LLM", "llm.model_name": "coder"} | counts, **{"scope": "oi"} | options)


FAILED = {"status": "failure", "error_information": {"error_code": "500"}}
HIT = {"cache_hit": True, "start": 3.01, "end": 3.02}
ENVOY = {"service": "envoy", "scope": "envoyproxy/ai-gateway"}
# What was sent, and how many calls and input tokens that is.
CASES = {
    "an SDK, a gateway and a server": (three_senders(1), 1, 100),
    "on clocks minutes apart, across midnight": (three_senders(1, MIDNIGHT_S - 60, **at(MIDNIGHT_S + 120)), 1, 100),
    "and our proxy": ([*three_senders(1), proxied(reply_id(1))], 1, 100),
    "two equal calls at once": ([*three_senders(1), *three_senders(2)], 2, 200),
    "two equal calls that one sender each saw": ([sdk_span(reply_id(1)), litellm_entry(reply_id(2))], 2, 200),
    "a cache's hit has its original's id": (
        [
            *three_senders(1),
            sdk_span(reply_id(1), start=3, end=3.03),
            litellm_entry(f"{reply_id(1)}_cache_hit1.5", **HIT),
        ],
        2,
        100,
    ),
    "a stream whose SDK has no counts": ([sdk_span(reply_id(1), (None, None)), litellm_entry(reply_id(1))], 1, 100),
    "a trace with no reply's id": (
        [inferred_span((100, 20), end=9, **TRACE), inferred_span((100, 20), **ENVOY | TRACE), vllm_span("x", **TRACE)],
        1,
        100,
    ),
    "a trace that our proxy was in": ([inferred_span((100, 20), end=9, **TRACE), proxied(trace_id="ab" * 16)], 1, 100),
    "two calls in one trace": ([inferred_span((100, 20), **TRACE), sdk_span(tokens=(70, 5), **TRACE)], 2, 170),
    "two instrumentations in one program": (
        [inferred_span((None, None), spanId="01" * 8, **TRACE), sdk_span(parentSpanId="01" * 8, **TRACE)],
        1,
        100,
    ),
    "a server's span for each prompt": (
        [litellm_entry(reply_id(1)), *(vllm_span(f"{reply_id(1)}_{part}", (50, 10)) for part in range(2))],
        1,
        100,
    ),
    "equal embeddings, which have no id": (
        [
            make(None, (7, 0), **at(n / 100, end=end))
            for n in range(3)
            for make, end in ((sdk_span, 2), (litellm_entry, 1.97))
        ],
        3,
        21,
    ),
    "Ollama's ids, which repeat": ([sdk_span("chatcmpl-7"), litellm_entry("chatcmpl-7", (30, 5))], 2, 130),
    "a gateway that hides the reply's id": ([litellm_entry("resp_" + "x" * 200), proxied("resp_" + "1" * 32)], 1, 100),
    "a failure": ([sdk_span(tokens=(None, None), status={"code": 2}), litellm_entry(None, (0, 0), **FAILED)], 1, None),
    "an SDK beside the gateway, not before it": (
        [sdk_span(more={"server.address": "gpu-1", "server.port": 8000}), litellm_entry()],
        2,
        200,
    ),
}


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return Books(tmp_path_factory.mktemp("empty")).snapshot()


@pytest.mark.parametrize("name", CASES)
def test_how_many_calls_there_were(name, empty):
    entries, calls, input_tokens = CASES[name]
    sent = decode([ndjson(*events_of(*entries))]).events
    made = amendment_for(empty, sent[OBSERVATION], sent[CALL])
    counts = [*sent[CALL]["input_tokens"].to_pylist(), *(made.calls["input_tokens"].to_pylist() if made else ())]
    assert (len(counts), sum(filter(None, counts))) == (calls, input_tokens or 0)


def test_the_calls_are_the_same_in_one_batch_and_in_many(tmp_path):
    events = []
    for number, (entries, *_) in enumerate(CASES.values()):
        for event in map(decode_event, ndjson(*events_of(*entries)).splitlines()):
            apart = timedelta(minutes=30 * number)
            events.append(replace(event, sent_at=event.sent_at - apart, ended_at=event.ended_at - apart))
    whole = Books(tmp_path / "whole")
    whole.store(*events)
    assert len(right := whole.rows(CALLS)) == sum(calls for _, calls, _ in CASES.values())
    for step in (1, -1):
        piecemeal = Books(tmp_path / str(step))
        for part in range(4)[::step]:
            piecemeal.store(*events[part::4] * 2)
        assert piecemeal.rows(CALLS) == right


def test_what_ran_is_the_servers_and_whose_it_is_the_gateways(intake):
    usage = {"usage_object": {"prompt_tokens_details": {"cached_tokens": 60}}}
    sdk = sdk_span(reply_id(1), more={"user.id": "ann"}, resource={"deployment.environment.name": "prod"})
    intake.store(
        *observed(sdk, litellm_entry(reply_id(1), metadata=usage, request_tags=["a:b"]), vllm_span(reply_id(1)))
    )
    assert intake.rows("SELECT tenant, user, tags, node, model, cached_tokens, queued_ms, seconds FROM calls") == [
        ("search", "ann", {"a": "b", "env": "prod"}, "gpu-1", "qwen3-coder", 60, 500, Decimal("1.3"))
    ]


def test_a_tenants_key_changes_nothing_of_anothers_call(empty):
    claim = observed(sdk_span(reply_id(1), (1, 1)), holder=Holder("tenant", "acme", "fm_1", "eve", {"a": "b"}))
    sent = decode([ndjson(*claim, *observed(litellm_entry(reply_id(1))))]).events
    made = amendment_for(empty, sent[OBSERVATION], sent[CALL]).calls
    assert made.select(["tenant", "input_tokens", "user", "key_id", "tags"]).to_pylist() == [
        {"tenant": "search", "input_tokens": 100, "user": None, "key_id": None, "tags": None}
    ]


def test_a_hit_in_the_gateways_cache_is_free_at_any_price(tmp_path):
    books = Books(tmp_path, billing={"currency": "EUR"})
    books.store(
        price(model="qwen3-coder", per_million_input=1_000_000),
        *events_of(*CASES["a cache's hit has its original's id"][0]),
    )
    assert books.rows("SELECT provider, cost FROM calls ORDER BY ended_at") == [("local", 100), ("cache", 0)]


def test_a_busy_fleet_in_any_order_with_compaction_prices_and_crashes(tmp_path, monkeypatch):
    chance, entries = random.Random(1), []
    for number in range(150):
        seconds, has_id = MIDNIGHT_S - 8 + number / 10, chance.random() < 0.6
        tokens, response_id = (10 + number % 3, 5), reply_id(number) if has_id else None
        entries.append(litellm_entry(response_id, tokens, **at(seconds, 0.05, 1.99)))
        entries += [sdk_span(response_id, tokens, **at(seconds))] * (chance.random() < 0.7)
        entries += [vllm_span(response_id, tokens, **at(seconds, 0.1, 1.98))] * (chance.random() < 0.7)
    events = [*events_of(*entries), price(model="qwen3-coder", per_million_input=1_000_000)]
    whole, books = Books(tmp_path / "whole"), Books(tmp_path / "piecemeal")
    whole.store(*events)
    assert whole.rows("SELECT count(*), sum(cost) FROM calls") == [(150, 150 * 11)]

    monkeypatch.setattr("fleetmeter_streams.maintenance.LOOSE_FILES_MAX", 2)
    events += chance.sample(events[:-1], 100)
    chance.shuffle(events)
    for part in range(4):
        with monkeypatch.context() as crashing, pytest.raises(KeyboardInterrupt):
            crashing.setattr(Ledger, "commit", lambda *arguments: (_ for _ in ()).throw(KeyboardInterrupt))
            books.store(*events[part::4])
        books.store(*events[part::4])
        Maintenance(books.ledger).work()
    assert books.rows(CALLS) == whole.rows(CALLS)
    assert (list(differences(books.snapshot())), books.rejects()) == ([], [])
    list(rebuild(books.ledger))
    assert books.rows(CALLS) == whole.rows(CALLS)


def test_a_burst_of_equal_calls_is_paired_off(intake):
    spans = [sdk_span(None, (7, 0), end=2.3 + n / 1e4) for n in range(100)]
    intake.store(*observed(*spans, *(litellm_entry(None, (7, 0), end=2 + n / 1e4) for n in range(100))))
    assert intake.value("SELECT count(*) FROM calls") == 100


def test_verify_finds_a_lost_call_and_rebuild_brings_it_back(intake, tmp_path):
    intake.store(*observed(*three_senders(1), *three_senders(2, 60)))
    right, snapshot = intake.rows(CALLS), intake.snapshot()
    assert not list(differences(snapshot, memory=tmp_path / "verified"))
    [file] = snapshot.files("call")
    kept = snapshot.store.read(file).filter(pc.field("response_id") == reply_id(1))
    intake.ledger.commit(snapshot, Change(rewrite_calls(snapshot.store, kept), snapshot.with_summaries(file)))
    [difference] = differences(intake.snapshot(), memory=tmp_path / "verified")
    assert "give 1 calls that are not stored" in difference
    list(rebuild(intake.ledger))
    assert intake.rows(CALLS) == right


def test_a_late_span_keeps_a_reassignment_and_brings_no_forgotten_user_back(cli):
    books = cli.books
    books.store(*observed(litellm_entry(reply_id(1), end_user="ann-marie")))
    cli("reassign --tenant search --to ads --reason renamed")
    cli("forget --user ann-marie")
    books.store(*observed(sdk_span(reply_id(1), more={"user.id": "ann-marie"})))
    assert books.rows("SELECT tenant, user FROM calls") == [("ads", None)]
    assert books.rows("SELECT user FROM observations") == [(None,), (None,)]
    assert list(differences(books.snapshot())) == []


def test_diagnose_finds_the_concurrency_that_no_proxy_measured(cli):
    """Four calls at a time, one after another."""
    spans = [vllm_span(reply_id(n), **at(n // 4 * 2)) for n in range(48)]
    cli.books.store(*observed(*spans))
    [found] = cli.rows("diagnose")
    assert (found["calls"], found["concurrency"], found["decode_tps"]) == (48, 4, 19)
