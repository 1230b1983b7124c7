import math
import random
import statistics
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
import pytest

from fleetmeter_core.capacity.simulation import Agents, Arrivals, SimulatedCall, simulate
from fleetmeter_core.capacity.sizer import Sizer, Target, Workload
from fleetmeter_core.events.capacity import Level, Profile, RetryTrial
from fleetmeter_warehouse.reports.ranges import BadParameter
from tests.capacity import batching
from tests.capacity.batching import H100, Clients
from tests.capacity.reports import sized
from tests.support.books import Books, call, price, timing, utc
from tests.support.samples import gpu_sample, server_sample

START = utc("2026-12-01T10:00:00")
# On the profile below: one second of prompt, and four of reply.
STEP = SimulatedCall(prompt_tokens=1000, cached_tokens=0, output_tokens=201)
STEPS = {"prompt_tokens": 1000, "output_tokens": 201, "retry_rate": 0}


def profile(*, slots=4, batches=True, **fields):
    shares = {count: 1 if batches else 1 / count for count in (1, slots)}
    levels = (
        Level(concurrency=count, prompt_tps=1000 * share, decode_tps=50 * share) for count, share in shares.items()
    )
    return Profile(**{"model": "smol", "prompt_tokens_max": 2000} | fields, levels=tuple(levels))


def test_the_queue_matches_erlangs_formula():
    luck, slots, load = random.Random(1), 4, 3.0
    requests = [SimulatedCall(1, 0, 1 + round(luck.expovariate(1 / 500))) for _ in range(60_000)]
    arrivals = Arrivals([luck.expovariate(load / 10) for _ in requests])
    found = simulate(profile(), requests, arrivals, nodes=2, slots=2)
    all_busy = load**slots / math.factorial(slots) * slots / (slots - load)
    waits = all_busy / (all_busy + sum(load**count / math.factorial(count) for count in range(slots)))
    assert found.queued_p95_s == pytest.approx(10 / (slots - load) * math.log(waits / 0.05), rel=0.1)
    assert (found.utilization, found.calls_per_second) == pytest.approx((0.75, 0.3), rel=0.02)


@pytest.mark.parametrize(
    ("server", "agents", "calls_per_second", "first_token_s", "latency_s"),
    [
        pytest.param(profile(), Agents(4, 0), 0.8, 1, 5, id="perfect batching"),
        pytest.param(profile(), Agents(4, 5), 0.4, 1, 5, id="agents that think"),
        pytest.param(profile(), Agents(8, 0), 0.8, 6, 10, id="twice as many as slots"),
        pytest.param(profile(batches=False), Agents(4, 0), 0.2, 4, 20, id="no gain from batching"),
        pytest.param(profile(prompt_drag=0.002), Agents(1, 0), 1 / 6, 2, 6, id="context slows the prompt"),
        pytest.param(profile(decode_drag=1 / 1100), Agents(1, 0), 1 / 9, 1, 9, id="context slows the reply"),
    ],
)
def test_agents_in_step(server, agents, calls_per_second, first_token_s, latency_s):
    found = simulate(server, [STEP] * 2000, agents, nodes=1, slots=4)
    expected = (calls_per_second, first_token_s, latency_s)
    assert (found.calls_per_second, found.first_token_p95_s, found.latency_p95_s) == pytest.approx(expected, rel=0.01)


def test_a_neighbours_prompt_stalls_a_reply():
    pairs = Arrivals([100, 2])
    stalled, free = (simulate(profile(prefill_stall=stall), [STEP] * 40, pairs, nodes=1, slots=4) for stall in (1, 0))
    assert (stalled.latency_p95_s, free.latency_p95_s) == pytest.approx((6, 5))


@pytest.mark.parametrize(("cost_ratio", "first_token_s"), [(0.2, 1), (1, 1.8), (None, 1.8)])
def test_a_retry_costs_what_the_probe_found(cost_ratio, first_token_s):
    trial = cost_ratio and RetryTrial(prompt_tokens=1000, reprocessed_tokens=0, estimated=False, cost_ratio=cost_ratio)
    found = simulate(profile(retry=trial), [STEP._replace(retried=True)] * 40, Agents(1, 0), nodes=1, slots=1)
    assert found.first_token_p95_s == pytest.approx(first_token_s)


def test_traffic_that_outruns_the_fleet_never_meets_a_target_however_lax():
    sizer = Sizer(profile(), Workload([STEP], Arrivals([1.2])))
    assert sizer.smallest(Target(first_token_s=86_400), [4]).nodes == 2


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """A profile of smol, and an hour of calls to coder, one every two seconds, on a node that runs three at once."""
    books = Books(tmp_path_factory.mktemp("sizing"))
    events = [
        msgspec.to_builtins(profile(hardware="A10", batches=False)),
        msgspec.to_builtins(profile(hardware="H200", node="gpu-9")),
        {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": "2", "gpus": 2, "valid_from": "2020-01-01T00:00:00Z"},
        price(
            provider="openai",
            model="big",
            valid_from="2020-01-01T00:00:00Z",
            per_million_input=2,
            per_million_output=10,
        ),
    ]
    for index in range(1790):
        sent_at = START + timedelta(seconds=2 * index)
        event = call(
            model="coder",
            sent_at=sent_at,
            ended_at=sent_at + timedelta(seconds=5),
            input_tokens=1000,
            output_tokens=201,
        )
        events += [event, timing(event, prompt_tps=1000, decode_tps=50, concurrency=2.6)]
    assert not books.store(*events).rejects
    return books


@pytest.mark.parametrize(("agents", "nodes"), [(4, 1), (6, 2), pytest.param(400, 97, id="a p95 lets a few wait")])
def test_the_fewest_nodes_for_agents_and_their_cost(books, agents, nodes):
    found = sized(books, model="smol", agents=agents, first_token_s=1.5, per_gpu_hour=Decimal("4.40"), **STEPS)
    assert (found.speeds_from, found.hardware, found.nodes, found.slots) == ("profile", "H200", nodes, 4)
    assert (found.first_token_p95_ms, found.calls_per_second) == pytest.approx((1000, agents / 5), rel=0.04)
    assert found.monthly_cost == nodes * Decimal("3212.00")
    assert found.beyond_measured == []


def test_the_range_allows_for_slower_and_faster_nodes(books):
    found = sized(books, model="smol", hardware="A10", agents=12, latency_s=15.5, **STEPS)
    assert (found.nodes_low, found.nodes, found.nodes_high, found.monthly_cost) == (4, 4, 6, None)


def test_recorded_traffic_grows_and_is_priced_by_its_node_and_against_the_cloud(books):
    today, grown = sized(books), sized(books, growth=4, against="openai/big")
    assert (today.model, today.speeds_from, today.nodes, today.slots) == ("coder", "calls", 1, 3)
    assert today.utilization == pytest.approx(2.5 / 3, rel=0.02)
    assert (grown.nodes, grown.gpus, grown.monthly_cost) == (4, 8, 8 * 2 * 730)
    assert grown.calls_per_month == pytest.approx(2 * 730 * 3600, rel=0.002)
    assert grown.cloud_monthly_cost == grown.calls_per_month * Decimal("0.00401")
    assert grown.break_even_calls_per_month == math.ceil(8 * 2 * 730 / 0.00401)


def test_a_given_fleet_is_predicted_and_what_was_not_measured_is_said(books):
    found = sized(books, model="smol", agents=16, nodes=1, slots=8, first_token_s=2, **STEPS | {"prompt_tokens": 9000})
    assert not found.meets_target
    assert [note.split(",")[0].split(".")[0] for note in found.beyond_measured] == [
        "Speeds were measured up to 4 at once",
        "Prompts reach 9",
    ]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"model": "absent", "agents": 1}, "no profile or recorded calls .* 'absent'. `fleetmeter probe URL`"),
        ({"model": "smol"}, "no traffic of 'smol' to replay"),
        ({"first_token_s": 0.5}, "with a node to itself, p95 is 1 s"),
        ({"against": "openai/absent"}, "'openai/absent' has no price"),
        ({"agents": 0}, "agents: must be from 1 to 10,000"),
        ({"growth": math.nan}, "growth: must be from"),
        ({"per_gpu_hour": Decimal("NaN")}, "per_gpu_hour: must be from"),
        ({"agents": 2, "growth": 2}, "cannot go with agents"),
        ({"prompt_tokens": 5}, "Give both or neither"),
        ({**STEPS, "cached_tokens": 1001}, "cannot be more"),
    ],
)
def test_a_question_with_no_answer_says_why(books, question, message):
    with pytest.raises(BadParameter, match=message):
        sized(books, **question)


# What a probe finds of the server in batching.py, with only the fields that format 1 stored.
BATCHING_PROFILE = {
    "type": "profile",
    "model": "smol",
    "node": "gpu-1",
    "levels": [
        {
            "concurrency": count,
            "prompt_tps": 1 / H100.token_s / count,
            "decode_tps": 1 / (H100.step_s + count * H100.step_s_per_call),
        }
        for count in (1, 2, 8, 32, 256)
    ],
    "prompt_tokens_max": 32_768,
    "prompt_drag": H100.attention_s / H100.token_s,
    "decode_drag": H100.context_s / H100.step_s,
    "prefill_stall": 0.88,
}
CODING_AGENTS = Clients(30, 3, 8000, 7168, 300, until_s=300)


@pytest.fixture(scope="module")
def batching_books(tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("batching"))
    # A mix that is none of those to be predicted.
    served = batching.serve(Clients(20, 2, 300, 0, 250), Clients(3, 4, 5000, 0, 40), Clients(6, 8, 12_000, 11_000, 400))
    assert not books.store(BATCHING_PROFILE, *batching.recorded(served)).rejects
    return books


def sized_for(books, clients, **question):
    sizes = {name: getattr(clients, name) for name in ("prompt_tokens", "cached_tokens", "output_tokens", "spread")}
    return sized(books, agents=clients.count, think_s=clients.think_s, retry_rate=0, **sizes, **question)


@pytest.mark.parametrize(("speeds_from", "rate_error", "time_error"), [("profile", 0.1, 0.2), ("calls", 0.15, 0.3)])
@pytest.mark.parametrize(
    ("clients", "kv_cache_tokens"),
    [
        pytest.param(CODING_AGENTS, 10**9, id="long cached contexts"),
        pytest.param(CODING_AGENTS, 80_000, id="and room for only nine of them"),
        pytest.param(Clients(50, 2, 600, 0, 200), 10**9, id="chat"),
        pytest.param(Clients(12, 1, 6000, 0, 60, until_s=300), 10**9, id="long prompts"),
    ],
)
def test_a_server_that_batches_runs_as_predicted(
    batching_books, clients, kv_cache_tokens, speeds_from, rate_error, time_error
):
    steady = [
        each for each in batching.serve(clients, kv_cache_tokens=kv_cache_tokens) if 30 < each.ended_s < clients.until_s
    ]
    quantiles = statistics.quantiles([1000 * (each.ended_s - each.at_s) for each in steady], n=20)
    question = {"nodes": 1, "slots": 256, "kv_cache_tokens": kv_cache_tokens, "speeds_from": speeds_from}
    found = sized_for(batching_books, clients, **question)
    assert found.calls_per_second == pytest.approx(len(steady) / (clients.until_s - 30), rel=rate_error)
    assert (found.latency_p50_ms, found.latency_p95_ms) == pytest.approx((quantiles[9], quantiles[18]), rel=time_error)
    assert found.gpu_utilization > 0.9


def test_thirty_coding_agents_keep_a_gpu_busy_and_take_over_five_seconds_a_call(batching_books):
    found = sized_for(batching_books, CODING_AGENTS._replace(spread=0), nodes=1, slots=256)
    assert (found.latency_p50_ms, found.gpu_utilization) == pytest.approx((5300, 1), rel=0.05)


def test_the_sampled_kv_cache_and_cards_decide_how_many_to_buy(tmp_path):
    books, now = Books(tmp_path), datetime.now(UTC) - timedelta(minutes=5)
    books.store(msgspec.to_builtins(profile(node="gpu-1")))
    question = {"agents": 4, "first_token_s": 1.5, "per_gpu_hour": Decimal(1), **STEPS}
    assert (sized(books, **question).nodes, sized(books, **question).gpus) == (1, 1)

    books.store(server_sample(now, kv_cache_tokens=2500), *(gpu_sample(now, gpu=gpu) for gpu in "abcd"))
    found = sized(books, **question)
    assert (found.kv_cache_tokens, found.nodes, found.gpus) == (2500, 2, 8)
    with pytest.raises(BadParameter, match="calls reach 1,201 tokens, and a node's KV cache holds 1,000"):
        sized(books, kv_cache_tokens=1000, **question)

    books.store({"type": "server_gpus", "node": "gpu-1", "model": "smol", "gpus": 0.75, "valid_from": now})
    found = sized(books, **question)
    assert (found.nodes, found.gpus, found.monthly_cost) == (2, 2, Decimal("1.5") * 730)

    books.store({"type": "node_cost", "node": "gpu-1", "per_month": "4000", "gpus": 4, "valid_from": now})
    assert sized(books, **question | {"per_gpu_hour": None}).monthly_cost == 1500
