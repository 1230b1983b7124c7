from datetime import timedelta

import pytest

from tests.capacity.fleets import HELD_OUT_SEEDS, judged
from tests.capacity.reports import diagnosed
from tests.support.books import Books, call, timing, utc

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


def test_an_empty_ledger_or_range_has_no_rows(tmp_path, diagnose):
    assert diagnosed(Books(tmp_path / "empty")) == []
    assert diagnose(*calls("a", decode_tps=40), since="2026-12-02") == {}


def test_planted_causes_are_found_in_200_fleets(tmp_path):
    nodes = judged(Books(tmp_path), HELD_OUT_SEEDS)
    healthy = [row["verdict"] for node, row in nodes if node.verdict == "healthy"]
    assert sum(node.verdict == row["verdict"] for node, row in nodes) >= 0.95 * len(nodes)
    assert sum(verdict != "healthy" for verdict in healthy) <= 0.02 * len(healthy)
