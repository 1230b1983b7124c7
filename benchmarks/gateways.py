"""Calls for each CPU-second on the routes for gateways, in batches of 512, and in the worker that merges them.

python -m benchmarks.gateways [BATCHES]

A route's figure is the CPU of a whole `fleetmeter api` process, from the socket to the spool. LiteLLM's entries and
spans are filled up to the size of its real ones without prompts: 14 kB, and 80 attributes.
"""

import json
import sys
import tempfile
import time

import httpx
import psutil

from fleetmeter_core.events.fields import encode_lines
from fleetmeter_producers.gateways import cloudevents
from fleetmeter_streams.step import Sender
from tests.gateways.senders import (
    PROTOBUF,
    as_json,
    as_protobuf,
    cloud_event,
    litellm_entry,
    observed,
    reply_id,
    sdk_span,
    vllm_span,
)
from tests.support.books import Books
from tests.support.processes import free_port
from tests.support.sites import Site

BATCH = 512
JSON = "application/json"


def in_one_resource(spans):
    [scope] = spans[0]["scopeSpans"]
    return spans[0] | {"scopeSpans": [scope | {"spans": [each["scopeSpans"][0]["spans"][0] for each in spans]}]}


def bodies():
    numbers = range(BATCH)
    prices = {"model_map_information": {f"input_cost_per_token_above_{n}k_tokens": None for n in range(280)}}
    metadata = {f"user_api_key_field_{n}": None for n in range(45)}
    attributes = {f"metadata.field_{n}": "None" for n in range(67)}
    own = ("litellm.call_id", "hidden_params", "metadata.usage_object")
    sdk = in_one_resource([sdk_span(reply_id(n), (100 + n, 1 + n % 97)) for n in numbers])
    yield "an SDK's spans, protobuf", "/v1/traces", PROTOBUF, as_protobuf(sdk)
    yield "an SDK's spans, JSON", "/v1/traces", JSON, as_json(sdk)
    yield (
        "vLLM's spans",
        "/v1/traces",
        PROTOBUF,
        as_protobuf(
            in_one_resource([vllm_span(reply_id(n), (100 + n, 1 + n % 97), pace=1 + n / 1e4) for n in numbers])
        ),
    )
    spans = in_one_resource(
        [sdk_span(reply_id(n), (100 + n, 9), attributes | dict.fromkeys(own, str(n))) for n in numbers]
    )
    yield "LiteLLM's spans", "/v1/traces", PROTOBUF, as_protobuf(spans)
    entries = [litellm_entry(reply_id(n), metadata=metadata, **prices) for n in numbers]
    yield "LiteLLM's log", "/v1/ingest/litellm", JSON, json.dumps(entries).encode()
    yield "CloudEvents", "/v1/events", cloudevents.BATCH, json.dumps([cloud_event(id=str(n)) for n in numbers]).encode()


def routes(folder, batches):
    port = free_port()
    with Site(folder).start("api", "--port", port) as api, httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        api.wait_for_port(port)
        for name, path, content_type, body in bodies():
            for count in (2, batches):
                before_s = sum(psutil.Process(api.pid).cpu_times()[:2])
                for _ in range(count):
                    client.post(
                        path, content=body, headers={"content-type": content_type}, timeout=60
                    ).raise_for_status()
            cpu_s = sum(psutil.Process(api.pid).cpu_times()[:2]) - before_s
            print(f"{name}, {len(body) // BATCH:,} bytes each: {batches * BATCH / cpu_s:,.0f} calls a CPU-second")


def worker(folder, makers, commits=20, calls=2_000):
    """A commit for each 2 s of 1,000 calls a second. Each further sender's reports come a commit later."""
    books, cpu_s = Books(folder), 0.0
    for commit in range(commits + len(makers) - 1):
        entries = [
            make(reply_id(n), (100 + n % 900, 1 + n % 97), start=n / 1000, end=n / 1000 + 2)
            for late, make in enumerate(makers)
            if 0 <= commit - late < commits
            for n in range((commit - late) * calls, (commit - late + 1) * calls)
        ]
        record, before_s = encode_lines(observed(*entries)), time.process_time()
        books.step.store([record], Sender.named("benchmark"))
        books.step.tend()
        cpu_s += time.process_time() - before_s
    assert books.value("SELECT count(*) FROM calls") == commits * calls
    print(f"the worker, with {len(makers)} reports of each call: {commits * calls / cpu_s:,.0f} calls a CPU-second")


def main(batches=40):
    with tempfile.TemporaryDirectory() as folder:
        routes(f"{folder}/api", batches)
        worker(f"{folder}/one", [litellm_entry])
        worker(f"{folder}/three", [litellm_entry, sdk_span, vllm_span])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
