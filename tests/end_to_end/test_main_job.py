"""A real model's calls through `fleetmeter up`, embedded and on Kafka."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.support.books import call, ndjson
from tests.support.processes import run
from tests.support.services import MODEL
from tests.support.sites import Site, kafka_section

PER_SECOND = Decimal("0.0004")
QUESTION = [{"role": "user", "content": "Count from one to fifty."}]


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def stack(request, tmp_path_factory, llama_server):
    kafka = kafka_section(request.getfixturevalue("kafka_broker")) if request.param == "kafka" else None
    site = Site(tmp_path_factory.mktemp("site"), kafka=kafka)
    with site.up(llama_server) as up:
        options = ("--capabilities", "tools", "--context-window", "128k", "--per-second", PER_SECOND)
        site.run_here("provider", "model", "local", MODEL, *options)
        yield SimpleNamespace(site=site, up=up, llama_url=llama_server)


def client_of(stack, tenant):
    headers = {"X-Fleetmeter-Tenant": tenant}
    return openai.OpenAI(base_url=f"{stack.up.proxy_url}/v1", api_key="unused", default_headers=headers, max_retries=0)


def stored(stack, tenant, count):
    def all_of_them():
        rows = stack.site.rows(f"SELECT * FROM calls WHERE tenant = '{tenant}' ORDER BY sent_at")
        return rows if len(rows) >= count else None

    return stack.up.wait_until(all_of_them)


def tokens_that_llama_generated(stack):
    return int(
        re.search(r"^llamacpp:tokens_predicted_total (\d+)", httpx.get(f"{stack.llama_url}/metrics").text, re.M)[1]
    )


def test_stored_tokens_are_the_servers_own_counts(stack):
    generated_before = tokens_that_llama_generated(stack)
    with client_of(stack, "counted") as client:
        reply = client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=12)
        # This client asks for no usage, so the proxy must.
        chunks = list(client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=9, stream=True))
    assert any(chunk.choices[0].delta.content for chunk in chunks)

    whole, streamed = stored(stack, "counted", 2)
    assert (whole["input_tokens"], whole["output_tokens"]) == (reply.usage.prompt_tokens, reply.usage.completion_tokens)
    assert streamed["input_tokens"] == reply.usage.prompt_tokens
    assert whole["output_tokens"] + streamed["output_tokens"] == tokens_that_llama_generated(stack) - generated_before
    assert not whole["tokens_estimated"] and not streamed["tokens_estimated"]
    assert streamed["first_token_ms"] > 0


def test_four_of_six_calls_run_and_waiting_is_free(stack):
    def ask(_):
        client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=6, extra_body={"ignore_eos": True})

    with client_of(stack, "crowd") as client, ThreadPoolExecutor(6) as threads:
        list(threads.map(ask, range(6)))

    calls = stored(stack, "crowd", 6)
    running_at_each_start = [
        sum(other["sent_at"] <= one["sent_at"] < other["ended_at"] for other in calls) for one in calls
    ]
    assert max(running_at_each_start) == 4
    first_end = min(one["ended_at"] for one in calls)
    for waiter in calls[4:]:
        arrived_at = waiter["sent_at"] - timedelta(milliseconds=waiter["queued_ms"])
        assert arrived_at < first_end <= waiter["sent_at"]
    for one in calls:
        seconds = Decimal((one["ended_at"] - one["sent_at"]) // timedelta(microseconds=1)) / 10**6
        assert one["cost"] == seconds * PER_SECOND > 0


def test_a_malformed_line_is_rejected_and_its_neighbours_are_stored(stack):
    good = [call(tenant="neighbour", input_tokens=5, output_tokens=2) for _ in range(2)]
    body = ndjson(good[0], b'{"type":"call","id":', call(tenant="neighbour", input_tokens=-1), good[1])
    httpx.post(f"{stack.up.api_url}/v1/events", content=body).raise_for_status()

    assert {row["id"] for row in stored(stack, "neighbour", 2)} == {one["id"] for one in good}

    def reasons():
        rejects = httpx.get(f"{stack.up.api_url}/v1/pipeline").json()["latest_rejects"]
        return len(rejects) == 2 and " ".join(reject["reason"] for reject in rejects)

    both = stack.up.wait_until(reasons)
    assert "input_tokens" in both and re.search("malformed|truncated", both)


def test_plain_duckdb_in_another_process_gets_the_apis_totals(stack, tmp_path):
    with client_of(stack, "compared") as client:
        client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=4)
    stored(stack, "compared", 1)
    query = "SELECT tenant, count(*), sum(input_tokens), sum(output_tokens), sum(cost) FROM calls GROUP BY ALL"
    rows_in_file = f"duckdb.connect(sys.argv[1], read_only=True).sql({query!r}).fetchall()"
    script = f"import duckdb, json, sys; print(json.dumps({rows_in_file}, default=lambda cost: f'{{cost:f}}'))"

    def from_the_file():
        printed = run(sys.executable, "-c", script, stack.site.data_dir / "fleetmeter.duckdb", cwd=tmp_path).stdout
        return "compared" in printed and sorted(json.loads(printed))

    rows = httpx.get(f"{stack.up.api_url}/v1/usage", params={"by": "tenant"}).json()["data"]
    columns = ("tenant", "calls", "input_tokens", "output_tokens", "cost")
    assert stack.up.wait_until(from_the_file) == sorted([row[column] for column in columns] for row in rows)


def test_the_pipeline_is_healthy_and_has_said_nothing_but_that_lines_were_rejected(stack):
    stack.up.wait_for_url(f"{stack.up.api_url}/healthz")
    _, ready, later = stack.up.output.partition("Ready. Ctrl-C stops it, and loses nothing.\n")
    assert ready
    assert [line for line in later.splitlines() if " went to `rejects`, such as " not in line] == []
