from datetime import timedelta
from unittest import mock

import pytest

from fleetmeter_core.capacity.speeds import compare
from tests.capacity import batching
from tests.capacity.batching import Clients
from tests.capacity.fleets import HELD_OUT_SEEDS, judged
from tests.capacity.reports import diagnosed
from tests.support.books import Books, call, timing, utc
from tests.support.samples import gpu_sample, server_sample

START = utc("2026-12-01T00:00:00")


def calls(node, count=30, *, start=START, every_s=60, about=None, **figures):
    for index in range(count):
        event = call(node=node, ended_at=start + timedelta(seconds=index * every_s), **(about or {}))
        yield from (event, timing(event, **figures))


def curve(node, tps_by_concurrency):
    for concurrency, tps in tps_by_concurrency.items():
        yield from calls(node, concurrency=concurrency, decode_tps=tps, queued_ms=2)


def burst(*waits_ms, work_ms=3000, **figures):
    """Calls sent at one moment to llama.cpp, which reports no wait."""
    for wait_ms in waits_ms:
        event = call(sent_at=START, ended_at=START + timedelta(milliseconds=wait_ms + work_ms))
        speeds = {"prompt_ms": 100, "decode_ms": work_ms - 100, "decode_tps": 10, "source": "server"}
        yield from (event, timing(event, first_token_ms=wait_ms + 100, **speeds, **figures))


@pytest.fixture
def diagnose(tmp_path):
    def by_node(*events, **options):
        books = Books(tmp_path)
        assert not books.store(*events).rejects
        return {row["node"]: row for row in diagnosed(books, **options)}

    return by_node


def verdicts(rows):
    return {node: [row["verdict"], *row["also"]] for node, row in rows.items()}


def test_decode_speed_and_queue_time_alone_tell_healthy_from_too_small_and_busy(diagnose):
    rows = diagnose(
        *calls("a", decode_tps=41.7, queued_ms=3.1),
        *calls("b", decode_tps=9.8, queued_ms=2400),
        *calls("c", decode_tps=41, queued_ms=2400),
    )
    assert list(verdicts(rows).items()) == [("b", ["too_small"]), ("c", ["busy"]), ("a", ["healthy"])]
    assert [rows["b"][name] for name in ("decode_tps", "queued_ms", "peer_node", "peer_decode_tps")] == [
        9.8,
        2400,
        "a",
        41.7,
    ]
    assert "smaller model" in rows["b"]["advice"]
    assert "add a machine" in rows["c"]["advice"]


def test_a_node_is_compared_with_the_others_even_when_asked_for_alone(diagnose):
    rows = diagnose(*calls("a", decode_tps=40), *calls("b", decode_tps=10), node="b")
    assert verdicts(rows) == {"b": ["too_small"]}


def test_only_the_same_model_and_quantization_served_locally_is_a_peer(diagnose):
    rows = diagnose(
        *calls("slow", decode_tps=10, about={"quantization": "Q8_0"}),
        *calls("q4", decode_tps=40, about={"quantization": "Q4_K_M"}),
        *calls("other", decode_tps=40, about={"model": "tiny", "quantization": "Q8_0"}),
        *calls("relay", decode_tps=90, about={"provider": "openai", "quantization": "Q8_0"}),
    )
    assert verdicts(rows) == {"slow": ["healthy"], "q4": ["healthy"], "other": ["healthy"]}


def test_a_node_that_is_slower_only_for_its_concurrency_is_not_too_small(diagnose):
    rows = diagnose(*curve("alone", {1: 40}), *curve("crowded", {8: 12}), *curve("weak", {1: 12}))
    assert verdicts(rows) == {"alone": ["healthy"], "crowded": ["healthy"], "weak": ["too_small"]}


def test_oversubscribed_names_the_concurrency_where_the_total_stops_growing(diagnose):
    rows = diagnose(
        *curve("flat", {1: 40, 2: 37, 3: 33, 4: 30, 5: 24, 6: 20}),
        *curve("growing", {1: 40, 2: 37, 3: 33, 4: 30, 5: 28, 6: 26}),
    )
    assert verdicts(rows) == {"flat": ["oversubscribed"], "growing": ["healthy"]}
    assert (rows["flat"]["recommended_slots"], rows["growing"]["recommended_slots"]) == (4, None)
    assert [point["total_tps"] for point in rows["flat"]["curve"]] == [40, 74, 99, 120, 120, 120]


def test_one_burst_of_six_on_four_slots_is_oversubscribed(diagnose):
    [row] = diagnose(*burst(0, 0, 0, 0, 3000, 3000)).values()
    assert (row["verdict"], row["recommended_slots"]) == ("oversubscribed", 4)


def test_calls_that_wait_for_a_model_to_load_are_not_oversubscribed(diagnose):
    assert verdicts(diagnose(*burst(*[5000] * 12))) == {"gpu-1": ["healthy"]}


def test_waits_in_a_sample_of_a_log_give_slots_from_the_reported_concurrency(diagnose):
    figures = {"server_queued_ms": 1500, "queued_ms": 1500, "prompt_ms": 100, "decode_ms": 2900, "concurrency": 6}
    [row] = diagnose(*calls("a", **figures)).values()
    assert (row["verdict"], row["recommended_slots"]) == ("oversubscribed", 4)


def test_the_first_that_holds_is_the_verdict_and_the_others_are_listed(diagnose):
    long_prompts = {"about": {"input_tokens": 40_000}, "prompt_ms": 9000, "decode_ms": 1000, "decode_tps": 40}
    rows = diagnose(
        *calls("queued", queued_ms=5000, **long_prompts),
        *calls("prompt", queued_ms=5, **long_prompts),
        *calls("short", about={"input_tokens": 30}, prompt_ms=30, decode_ms=20, decode_tps=40),
    )
    assert verdicts(rows) == {"queued": ["busy", "prefill_bound"], "prompt": ["prefill_bound"], "short": ["healthy"]}
    assert rows["prompt"]["prefill_share"] == 0.9


def test_one_very_long_wait_or_absurd_speed_makes_no_verdict(diagnose):
    rows = diagnose(
        *calls("a", 100, decode_tps=40, queued_ms=3),
        *calls("a", 1, decode_tps=1e6, queued_ms=600_000),
        *calls("b", 100, decode_tps=40, queued_ms=3),
    )
    assert verdicts(rows) == {"a": ["healthy"], "b": ["healthy"]}


def days(node, *speeds, **figures):
    for day, tps in enumerate(speeds):
        yield from calls(node, 48, start=START + timedelta(days=day), every_s=1800, decode_tps=tps, **figures)


@pytest.mark.parametrize("since", [None, "2026-12-05T12:00"])
def test_regressed_says_since_when_even_if_that_is_before_the_range(diagnose, since):
    rows = diagnose(*days("fell", 40, 40, 40, 28, 28), *days("recovered", 40, 28, 28, 40, 40), since=since)
    assert verdicts(rows) == {"fell": ["regressed"], "recovered": ["healthy"]}
    fell = rows["fell"]
    assert (fell["regressed_since"], fell["past_decode_tps"], fell["decode_tps"]) == (utc("2026-12-04"), 40, 28)


def test_more_load_or_another_quantization_is_no_regression(diagnose):
    later = START + timedelta(days=1)
    rows = diagnose(
        *calls("loaded", decode_tps=40, concurrency=1),
        *calls("loaded", start=later, decode_tps=25, concurrency=4),
        *calls("requantized", decode_tps=40, about={"quantization": "Q4"}),
        *calls("requantized", start=later, decode_tps=25, about={"quantization": "Q8"}),
    )
    assert verdicts(rows) == {"loaded": ["healthy"], "requantized": ["healthy"]}


def test_few_calls_or_none_with_a_speed_are_not_enough_data(diagnose):
    rows = diagnose(*calls("few", 9, decode_tps=1), *calls("untimed", queued_ms=1), *calls("fast", decode_tps=50))
    assert verdicts(rows) == {"few": ["not_enough_data"], "untimed": ["not_enough_data"], "fast": ["healthy"]}


def test_a_server_that_fails_now_is_failing_and_its_callers_mistakes_are_not(diagnose):
    later = START + timedelta(hours=1)

    def errors(node, count, status, outcome="error", **when):
        return calls(node, count, about={"outcome": outcome, "status": status}, **{"start": later, "every_s": 1} | when)

    rows = diagnose(
        *(event for node in ("down", "misused", "refusing") for event in calls(node, 12, decode_tps=40)),
        *errors("down", 100, 500),
        *errors("misused", 100, 400),
        *errors("refusing", 100, 503, "refused"),
        *calls("flaky", 60, decode_tps=40),
        *errors("flaky", 15, 502, start=START, every_s=200),
        *calls("just now", 500, start=later, every_s=0.001, decode_tps=40),
        *errors("just now", 6, 500, start=later + timedelta(seconds=1)),
        *errors("recovered", 100, 500, start=START),
        *calls("recovered", 100, start=later, decode_tps=40),
    )
    assert {node: row["verdict"] for node, row in rows.items()} == {
        **dict.fromkeys(("down", "flaky", "just now"), "failing"),
        **dict.fromkeys(("misused", "refusing", "recovered"), "healthy"),
    }
    assert (rows["down"]["failed_calls"], rows["down"]["calls"]) == (100, 112)


def test_a_node_that_is_slower_than_identical_hardware_is_to_be_checked(diagnose):
    speeds = {
        "fast": ("H200", 45),
        "sick": ("h200", 10),
        "ailing": ("H200", 30),
        "fine": ("H200", 39),
        "l4": ("L4", 10),
    }
    rows = diagnose(
        *(e for node, (card, tps) in speeds.items() for e in calls(node, decode_tps=tps, about={"hardware": card}))
    )
    assert verdicts(rows) == {
        **{node: ["slower_than_identical"] for node in ("sick", "ailing")},
        "l4": ["too_small"],
        "fast": ["healthy"],
        "fine": ["healthy"],
    }
    assert (rows["sick"]["peer_node"], rows["sick"]["advice"][:15]) == ("fast", "Check this node")


def test_the_samples_say_which_hardware_is_identical_and_fewer_cards_are_not(diagnose):
    cards = {"a": (45, "12"), "b": (30, "12"), "half": (30, "1")}
    rows = diagnose(
        *(event for node, (tps, _) in cards.items() for event in calls(node, decode_tps=tps)),
        *(gpu_sample(START, node=node, gpu=gpu, hardware="H200") for node, (_, gpus) in cards.items() for gpu in gpus),
    )
    assert verdicts(rows) == {"b": ["slower_than_identical"], "a": ["healthy"], "half": ["healthy"]}


AT_DEFAULT_LIMIT = {"throttle_reasons": "power_cap", "power_limit_watts": 700, "default_power_limit_watts": 700}


@pytest.mark.parametrize(
    ("figures", "decode_tps", "cause"),
    [
        pytest.param({"throttle_reasons": "thermal"}, 40, "Heat", id="hot"),
        pytest.param({"throttle_reasons": "thermal", "heat_throttled_share": 0.03}, 40, None, id="hot for a moment"),
        pytest.param({"throttle_reasons": "thermal", "utilization": 0}, 40, None, id="hot with nothing to do"),
        pytest.param({"throttle_reasons": "power_brake"}, 40, "The power brake", id="braked"),
        pytest.param(AT_DEFAULT_LIMIT, 40, None, id="at full power"),
        pytest.param(AT_DEFAULT_LIMIT, 20, "Its power limit", id="at full power, and slow"),
        pytest.param(AT_DEFAULT_LIMIT | {"power_limit_watts": 300}, 40, "Its power limit", id="at a lowered limit"),
    ],
)
def test_a_card_that_heat_or_power_holds_down_is_throttled(diagnose, figures, decode_tps, cause):
    row = diagnose(
        *calls("gpu-1", decode_tps=decode_tps, about={"hardware": "H200"}),
        *calls("gpu-2", decode_tps=40, about={"hardware": "H200"}),
        gpu_sample(START, 600, utilization=0.9),
        gpu_sample(START, 600, gpu="GPU-1", **{"utilization": 0.9} | figures),
    )["gpu-1"]
    assert row["verdict"] == ("throttled" if cause else "healthy")
    assert cause is None or row["reason"].startswith(f"{cause} held the clocks of GPU-1 down for 100%")


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({"preemptions": 12}, "short_of_kv_cache"),
        ({"kv_cache_usage": 0.97, "waiting_calls": 6}, "short_of_kv_cache"),
        ({"kv_cache_usage": 0.97, "waiting_calls": 0, "preemptions": 1}, "healthy"),
        ({"kv_cache_usage": 0.3, "waiting_calls": 6}, "healthy"),
        ({"preemptions": 12, "model": "another"}, "healthy"),
    ],
)
def test_preemptions_or_waits_behind_a_full_cache_are_short_of_kv_cache(diagnose, figures, verdict):
    rows = diagnose(*calls("gpu-1", decode_tps=40), server_sample(START, 600, running_calls=20, **figures))
    assert verdicts(rows) == {"gpu-1": [verdict]}


def test_long_prompts_that_slow_replies_and_raise_the_concurrency_ask_for_no_cut_in_slots(diagnose):
    rows = diagnose(*(e for seed in range(6) for e in batching.recorded(batching.mixed(seed), node=f"gpu-{seed}")))
    assert {(row["verdict"], row["recommended_slots"]) for row in rows.values()} == {("healthy", None)}
    # The speeds alone do seem to fall.
    assert any(row["curve"][-1]["total_tps"] < max(each["total_tps"] for each in row["curve"]) for row in rows.values())


def test_heavier_calls_make_a_node_neither_slower_than_another_nor_regressed(diagnose):
    light, heavy = Clients(24, 1, 300, 0, 250, until_s=40), Clients(20, 1, 9000, 8000, 250, until_s=80)
    later = START + timedelta(minutes=10)

    def ran(node, clients, start=START, **server):
        return batching.recorded(batching.serve(clients, **server), start, node=node, hardware="H100")

    rows = diagnose(
        *ran("light", light),
        *ran("heavy", heavy),
        *ran("heavy and sick", heavy, slower_by=2),
        *ran("grew heavy", light),
        *ran("grew heavy", heavy, later),
        *ran("fell sick", light),
        *ran("fell sick", light, later, slower_by=2),
    )
    assert rows["heavy"]["decode_tps"] < 0.5 * rows["light"]["decode_tps"]
    assert verdicts(rows) == {
        **{node: ["healthy"] for node in ("light", "heavy", "grew heavy")},
        "heavy and sick": ["slower_than_identical"],
        "fell sick": ["regressed", "slower_than_identical"],
    }


def test_an_empty_ledger_or_range_has_no_rows(tmp_path, diagnose):
    assert diagnosed(Books(tmp_path / "empty")) == []
    assert diagnose(*calls("a", decode_tps=40), since="2026-12-02") == {}


def test_planted_causes_are_found_in_200_fleets(tmp_path):
    nodes = judged(Books(tmp_path), HELD_OUT_SEEDS)
    healthy = [row["verdict"] for node, row in nodes if node.verdict == "healthy"]
    assert sum(node.verdict == row["verdict"] for node, row in nodes) >= 0.95 * len(nodes)
    assert sum(verdict != "healthy" for verdict in healthy) <= 0.02 * len(healthy)


def test_a_large_fleet_is_judged_without_comparing_every_pair(diagnose):
    def node(name, hardware, tps):
        return calls(name, 10, about={"hardware": hardware}, decode_tps=tps, concurrency=1)

    fleet = [event for number in range(100) for event in node(f"new-{number}", "H100", 50 + number / 100)]
    fleet += [*node("old", "A100", 40), *node("old-sick", "A100", 28), *node("tiny", "T4", 10)]
    with mock.patch("fleetmeter_core.capacity.verdicts.compare", wraps=compare) as compared:
        rows = diagnose(*fleet)
    assert {name: (row["verdict"], row["peer_node"]) for name, row in rows.items() if row["verdict"] != "healthy"} == {
        "old-sick": ("slower_than_identical", "old"),
        "tiny": ("too_small", "new-99"),
    }
    assert compared.call_count < 10 * len(rows)


def test_a_name_that_reached_no_server_has_no_row(diagnose):
    refused = call(node="b", model="nope", outcome="refused", status=404, ended_at=START)
    assert list(diagnose(*calls("a", decode_tps=40), refused)) == ["a"]
