from datetime import timedelta
from decimal import Decimal
from unittest import mock

import pytest

from fleetmeter_core.capacity.reuse import cache_state
from fleetmeter_warehouse.reports import file_groups
from tests.capacity.reports import retried
from tests.support.books import Books, call, price, timing, utc
from tests.support.statements import compact_each

START = utc("2026-12-01T10:00:00")


def attempt(at_s, seconds, figures=None, **fields):
    sent_at = START + timedelta(seconds=at_s)
    event = call(
        **{"fingerprint": "f", "input_tokens": 47_000, "streamed": True} | fields,
        sent_at=sent_at,
        ended_at=sent_at + timedelta(seconds=seconds),
    )
    return [event, timing(event, **(figures or {}))]


def cancelled_and_retried(at_s, cached_tokens, **fields):
    """A prompt takes a millisecond a token, and a reply two seconds."""
    prompt_ms = 47_000 - cached_tokens
    fields = {"fingerprint": f"f{at_s}"} | fields
    return [
        *attempt(at_s, 46, outcome="cancelled", **fields),
        *attempt(at_s + 47, prompt_ms / 1000 + 2, {"prompt_ms": prompt_ms}, cached_tokens=cached_tokens, **fields),
    ]


@pytest.fixture
def report(tmp_path):
    def rows(*events, **options):
        books = Books(tmp_path)
        assert not books.store(*events).rejects
        return retried(books, **options)

    return rows


@pytest.mark.parametrize(("cached", "again", "wasted_s"), [(46_000, 1000, 1), (0, 47_000, 46)])
def test_a_retry_processes_again_what_it_does_not_reuse(report, cached, again, wasted_s):
    [row] = report(*cancelled_and_retried(0, cached))
    assert (row["calls"], row["retries"], row["retry_rate"]) == (2, 1, 0.5)
    assert (row["reprocessed_tokens"], row["estimated"], row["wasted_gpu_seconds"]) == (again, False, wasted_s)
    assert row["reprocessed_share"] == pytest.approx(again / 47_000, abs=1e-6)
    assert row["retry_cost_ratio"] == pytest.approx((again / 1000 + 2) / 46, abs=1e-3)


@pytest.mark.parametrize(
    ("first", "at_s", "second", "retries"),
    [
        pytest.param({"outcome": "error"}, 11, {}, 1, id="the same prompt after a failure"),
        pytest.param({"outcome": "cancelled"}, 11, {"node": "gpu-2"}, 1, id="on another node"),
        pytest.param({"outcome": "cancelled"}, 9, {}, 1, id="just before the hang-up is recorded"),
        pytest.param({}, 11, {"attempt": 1}, 1, id="the SDK says so"),
        pytest.param({}, 11, {"attempt": 1, "fingerprint": None}, 1, id="the SDK says so, and there is no fingerprint"),
        pytest.param({}, 11, {"attempt": 0}, 0, id="the same prompt after a success is a new request"),
        pytest.param({"outcome": "error"}, 1, {}, 0, id="sent while the other still ran"),
        pytest.param({"outcome": "error"}, 700, {}, 0, id="long after the failure"),
        pytest.param({"outcome": "error"}, 11, {"tenant": "other"}, 0, id="another tenant"),
        pytest.param({"outcome": "error"}, 11, {"fingerprint": "g"}, 0, id="another prompt"),
        pytest.param({"outcome": "error", "fingerprint": None}, 11, {"fingerprint": None}, 0, id="no fingerprints"),
    ],
)
def test_what_is_a_retry(report, first, at_s, second, retries):
    [row] = report(*attempt(0, 10, **first), *attempt(at_s, 10, **second), by=["model"])
    assert row["retries"] == retries


def test_a_retry_whose_earlier_attempt_is_unknown_wasted_its_own_prompt_time(report):
    [row] = report(*attempt(0, 5, {"prompt_ms": 3000}, fingerprint=None, retry_of="elsewhere", cached_tokens=44_000))
    assert (row["retries"], row["reprocessed_tokens"], row["wasted_gpu_seconds"]) == (1, 3000, 3)


def test_a_remote_retry_is_costed_by_its_charges(report):
    remote = {"provider": "openai", "input_tokens": 1_000_000}
    [row] = report(
        price(provider="openai", per_million_input=2, per_million_cached="0.5"),
        *attempt(0, 30, outcome="cancelled", **remote),
        *attempt(31, 30, cached_tokens=1_000_000, **remote),
    )
    assert (row["wasted_cost"], row["wasted_gpu_seconds"], row["retry_cost_ratio"]) == (2, 0, 0.25)


def test_the_earlier_attempt_may_be_before_the_range(report):
    [row] = report(*cancelled_and_retried(0, 0), since="2026-12-01T10:01:00")
    assert (row["calls"], row["retries"], row["wasted_gpu_seconds"]) == (1, 1, 46)


def test_nothing_is_done_again_after_a_refusal(report):
    [row] = report(
        *attempt(0, 0.1, outcome="error", status=429), *attempt(1, 47, {"prompt_ms": 47_000}, cached_tokens=0)
    )
    assert (row["retries"], row["reprocessed_tokens"], row["wasted_gpu_seconds"]) == (1, 0, 0)


def test_waste_is_the_attempts_own_share_of_gpu_cost_less_the_prompt_that_was_reused(tmp_path):
    def node_cost(per_gpu_hour, valid_from):
        return {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": per_gpu_hour, "gpus": 8, "valid_from": valid_from}

    books = Books(tmp_path)
    books.store(
        node_cost("4.40", "2026-01-01T00:00:00Z"),
        node_cost("9", "2026-12-01T10:01:30Z"),
        price(per_second="0.01"),
        # It had the node to itself, for 10 s of prompt and 20 s of reply.
        *attempt(0, 30, {"first_token_ms": 10_000}, outcome="cancelled"),
        *attempt(31, 40, {"first_token_ms": 7000}, cached_tokens=14_000),
        *attempt(200, 1, fingerprint="later"),
    )
    [row] = retried(books)
    cancelled = "FROM call_gpu_cost WHERE outcome = 'cancelled'"
    [(prompt_s, decode_s)] = books.rows(f"SELECT prompt_gpu_seconds::DOUBLE, decode_gpu_seconds::DOUBLE {cancelled}")
    assert prompt_s + decode_s == pytest.approx(30 * 8)
    assert row["wasted_gpu_seconds"] == pytest.approx(0.7 * prompt_s + decode_s, abs=1e-3)
    assert float(row["wasted_gpu_cost"]) == pytest.approx(row["wasted_gpu_seconds"] * 4.40 / 3600, abs=1e-6)
    assert row["wasted_cost"] == Decimal("0.3")


def test_on_a_node_with_no_cost_waste_is_an_equal_part_of_its_time(report):
    [row] = report(
        *attempt(0, 30, {"first_token_ms": 10_000, "concurrency": 4}, outcome="cancelled"),
        *attempt(31, 40, {"first_token_ms": 7000}, cached_tokens=14_000),
    )
    assert (row["wasted_gpu_seconds"], row["wasted_gpu_cost"]) == ((7 + 20) / 4, None)


@pytest.mark.parametrize(("first_token_ms", "again"), [(470, 470), (47_000, 47_000), (60_000, 47_000)])
@pytest.mark.parametrize("says", [{}, {"cached_tokens": 0}], ids=["no count", "a count that is always 0"])
def test_without_a_count_of_hits_reuse_is_estimated_from_the_first_token(report, first_token_ms, again, says):
    [row] = report(
        *attempt(-100, 12, {"first_token_ms": 10_000}, input_tokens=10_000, fingerprint="cold"),
        *attempt(0, 30, outcome="cancelled"),
        *attempt(31, 70, {"first_token_ms": first_token_ms, "inferred_cached_tokens": 47_000}, **says),
    )
    assert (row["reprocessed_tokens"], row["estimated"]) == (again, True)


def test_a_retry_whose_reuse_cannot_be_known_is_left_out_of_the_share(report):
    [row] = report(*attempt(0, 30, outcome="cancelled"), *attempt(31, 70, streamed=False))
    assert (row["retries"], row["retry_prompt_tokens"], row["reprocessed_share"]) == (1, 0, None)


def test_a_stack_whose_retries_stopped_reusing_the_cache_is_flagged(report):
    hits = {"broke": [46_000] * 5 + [0] * 4, "fine": [46_000] * 9, "off": [0] * 9}
    rows = report(
        *(
            event
            for node, cached in hits.items()
            for index, tokens in enumerate(cached)
            for event in cancelled_and_retried(1000 * index, tokens, node=node, tenant=node)
        )
    )
    assert {row["node"]: (row["cache"], row["cache_stopped_since"]) for row in rows} == {
        "broke": ("stopped", START + timedelta(seconds=5000 + 47 + 49)),
        "fine": ("reused", None),
        "off": ("never", None),
    }


def test_an_empty_ledger_or_range_has_no_rows(tmp_path, report):
    assert retried(Books(tmp_path / "empty")) == []
    assert report(*cancelled_and_retried(0, 0), since="2026-12-02") == []


@pytest.mark.parametrize(
    ("history", "state"),
    [
        pytest.param("", (None, None), id="no retries"),
        pytest.param("--", (None, None), id="too few to say"),
        pytest.param("+++---", ("stopped", 3), id="the shortest run that shows it"),
        pytest.param("++++++++--", ("reused", None), id="two misses"),
        pytest.param("+-+-++-+-+---", ("reused", None), id="a run that is no surprise"),
        pytest.param("++++++--+------", ("stopped", 6), id="a stray hit after the change"),
        pytest.param("++++----------++++++", ("reused", None), id="mended"),
    ],
)
def test_cache_state(history, state):
    assert cache_state([sign == "+" for sign in history]) == state


def test_retries_of_a_model_with_no_price_do_not_look_free(report):
    [row] = report(*cancelled_and_retried(0, 0))
    assert (row["retries"], row["wasted_cost"]) == (1, None)


def test_a_long_retry_is_found_from_another_group_of_files(tmp_path):
    books = Books(tmp_path)
    for events in (attempt(0, 46, outcome="cancelled"), attempt(400, 3000), attempt(9000, 1)):
        books.store(*events)
        compact_each(books)
    with mock.patch.object(file_groups, "GROUP_CALLS_MIN", 1):
        [row] = retried(books)
    assert (row["calls"], row["retries"], len(books.snapshot().files("call"))) == (3, 1, 3)
