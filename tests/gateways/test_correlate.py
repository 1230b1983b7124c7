"""The shortcuts over whole columns give what pairing every row would."""

import random

import numpy as np
import pyarrow as pa
import pytest

from fleetmeter_streams import correlate as correlation
from fleetmeter_streams.pairing import CORRELATING_COLUMNS
from fleetmeter_warehouse.kinds import all_kinds

SENDERS = [(None, None), ("sdk", "client"), ("oi", "client"), ("litellm", "gateway"), ("vllm", "server")]
SCHEMA = pa.schema(map(all_kinds()["observation"].schema.field, CORRELATING_COLUMNS))


def muddled_rows(seed):
    """Calls that some senders saw, where each fact is now and then lost, or another call's."""
    chance, rows = random.Random(seed), []
    muddle, apart_us = chance.choice([0, 0.03, 0.3]), chance.choice([10**4, 10**6, 10**8])

    def blurred(value, *others):
        return chance.choice(others) if chance.random() < muddle else value

    for number in range(40):
        tokens, trace = chance.choice([5, 7]), chance.choice([None, f"trace-{number // 3}"])
        reply = blurred(f"chatcmpl-{number:020}", None, f"chatcmpl-{number % 3}", f"msg_{number:020}")
        for sender, vantage in chance.sample(SENDERS, chance.randint(1, 4)) * blurred(1, 1, 2):
            end_us = number * apart_us + blurred(chance.randrange(10**5), 2 * 10**6, 2 * 10**8, 4 * 10**8)
            rows.append(
                {"sender": sender, "vantage": vantage, "id": str(len(rows)), "model": "smol", "outcome": "ok"}
                | {"response_id": blurred(reply, None, f"chatcmpl-{0:020}"), "trace_id": blurred(trace, None)}
                | {"gateway_call_id": blurred(None, str(number), "0"), "parent_span_id": blurred(None, "1", "9")}
                | {"input_tokens": blurred(tokens, None, 5), "cache_hit": blurred(False, True, False)}
                | {"sent_at": end_us - chance.randrange(3 * 10**5), "ended_at": end_us}
            )
    return pa.Table.from_pylist(rows, SCHEMA)


def calls_of(rows):
    calls = correlation.correlate(rows)
    return {frozenset(rows["id"].filter(calls == call).to_pylist()) for call in np.unique(calls)}


@pytest.mark.parametrize("seed", range(30))
def test_shortcuts_and_the_order_of_rows_change_nothing(seed, monkeypatch):
    rows = muddled_rows(seed)
    calls = calls_of(rows)
    assert 1 < len(calls) < len(rows)
    monkeypatch.setattr(correlation._Calls, "_settle", lambda self, runs, evidence: np.ones(len(runs.rows), bool))
    assert calls_of(rows.take(np.arange(len(rows))[::-1])) == calls
