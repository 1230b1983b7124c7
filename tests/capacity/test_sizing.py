import math
import random
from datetime import timedelta
from decimal import Decimal

import msgspec
import pytest

from fleetmeter_core.capacity.simulation import Agents, Arrivals, SimulatedCall, simulate
from fleetmeter_core.capacity.sizer import Sizer, Target, Workload
from fleetmeter_core.events.capacity import Level, Profile, RetryTrial
from fleetmeter_warehouse.reports.ranges import BadParameter
from tests.capacity.reports import sized
from tests.support.books import Books, call, price, timing, utc

START = utc("2026-12-01T10:00:00")
# On the profile below: one second of prompt, and four of reply.
STEP = SimulatedCall(prompt_tokens=1000, cached_tokens=0, output_tokens=201)
STEPS = {"prompt_tokens": 1000, "output_tokens": 201, "retry_rate": 0}


def profile(*, slots=4, batching=True, **fields):
    shares = {count: 1 if batching else 1 / count for count in (1, slots)}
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
        pytest.param(profile(batching=False), Agents(4, 0), 0.2, 4, 20, id="no gain from batching"),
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
        msgspec.to_builtins(profile(hardware="A10", batching=False)),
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
