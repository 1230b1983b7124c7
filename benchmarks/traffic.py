"""Generated traffic for the benchmarks: 30 days of 50 tenants, 20 nodes and 5 models, the same in every run.

In a ledger, the calls also have 100,000 users and two tags.

python -m benchmarks.traffic 5_000_000    builds a ledger of that many calls, and prints its folder
"""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import CALL, Call, Timing
from fleetmeter_core.settings import BillingSettings, Settings
from fleetmeter_core.times import to_microseconds
from fleetmeter_streams.day_rollups import runs_due, write_rollups
from fleetmeter_streams.forget import with_column
from fleetmeter_streams.maintenance import COMPACTED_ROWS_MAX
from fleetmeter_streams.price import price
from fleetmeter_streams.step import Sender, Step
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.day_rollups import DAY_ROLLUPS
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import Change
from fleetmeter_warehouse.schema import event_columns, sent_columns
from fleetmeter_warehouse.shared_state import STATE_FOLDER
from tests.support.services.downloads import cached

START = datetime(2026, 12, 1, tzinfo=UTC)
DAYS = 30
TENANTS = [f"tenant-{number:02}" for number in range(50)]
NODES = [f"gpu-{number:02}" for number in range(20)]
MODELS = ["qwen3-coder", "llama-70b", "gemma-27b", "mistral-small", "gpt-cloud"]
PROVIDERS = ["local", "local", "local", "local", "openai"]

# Seldom UTC, where days would coincide with the ledger's partitions.
ZONE = "Europe/Budapest"
USERS = 100_000
PROJECTS_PER_TENANT = 4
ENVIRONMENTS = ["prod", "staging", "dev"]

PRICES = [
    Price(
        id=f"price-{model}",
        set_at=START,
        provider=provider,
        model=model,
        valid_from=START,
        per_second=Decimal("0.0004") if provider == "local" else None,
        per_million_input=Decimal("0.25") * rank,
        per_million_cached=Decimal("0.025") * rank,
        per_million_output=Decimal("1.5") * rank,
    )
    for rank, (provider, model) in enumerate(zip(PROVIDERS, MODELS, strict=True), 1)
]


def call_tables(calls, *, rows_max=COMPACTED_ROWS_MAX):
    """The calls with their timings, in order of time, in tables that each stay within one day."""
    for slot in _slots(calls, rows_max):
        yield _table(*slot)


def event_lines(calls):
    """Each call of a table with its timing, as the two lines of NDJSON that a proxy would write."""
    present = [name for name in calls.column_names if calls[name].null_count < len(calls)]

    def line(event_type, columns):
        values = (
            f"{c.name} := strftime({c.name}::TIMESTAMP, '%Y-%m-%dT%H:%M:%S.%fZ')" if c.name.endswith("_at") else c.name
            for c in columns
            if c.name in present
        )
        return (
            f"json_strip_nulls(to_json(struct_pack(type := '{event_type}', {', '.join(values)})))::VARCHAR || chr(10)"
        )

    with duckdb.connect().execute("SET TimeZone = 'UTC'") as connection:
        both = f"{line('call', event_columns(Call))} || {line('timing', event_columns(Timing))}"
        return connection.from_arrow(calls).select(f"encode({both})").to_arrow_table()[0].to_pylist()


def ledger_of(calls, days=DAYS, *, variant="", vary=lambda calls: calls):
    """The settings of a compacted, priced ledger of that many calls. It is shared, so copy it to change it.

    `vary` may change each table of calls first, for a ledger that is kept apart under the name `variant`.
    """
    schemas = [(kind.name, str(kind.schema)) for kind in all_kinds().values()]
    layout = hashlib.sha256(repr((schemas, DAY_ROLLUPS)).encode())
    name = f"books{variant}-{calls}-{days}-{layout.hexdigest()[:8]}"
    folder = cached(name, lambda folder: _build(folder, calls, days, vary))
    settings = Settings(data=str(folder))
    # A worker would have stored the statements' sums day by day, and must not do a month's while it is timed.
    Step(settings).settle()
    return settings


@contextlib.contextmanager
def scratch_copy(calls):
    """A folder whose fleetmeter-data is a copy of that ledger. Its files never change, so the copy shares them."""
    original = ledger_of(calls).data_dir
    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        # The lease of an API that was killed on the original would have commands wait for it.
        copy, state = Path(folder, "fleetmeter-data", "ledger"), shutil.ignore_patterns(STATE_FOLDER)
        shutil.copytree(original / "ledger", copy, copy_function=os.link, ignore=state)
        yield Path(folder)


def _build(folder, calls, days, vary):
    step = Step(Settings(data=str(folder), billing=BillingSettings(timezone=ZONE)))
    step.store([encode_lines(PRICES)], Sender.named("benchmark"))
    snapshot = step.ledger.snapshot()

    def write(slot):
        table = vary(_with_labels(_table(*slot)))
        return rewrite_calls(snapshot.store, price(table, snapshot.price_book), compacted=True)

    with ThreadPoolExecutor(2) as pool:
        files = [file for written in pool.map(write, _slots(calls, COMPACTED_ROWS_MAX, days)) for file in written]
    step.ledger.commit(snapshot, Change(files))
    # As a worker would, some minutes after each day.
    snapshot = step.ledger.snapshot()
    with ThreadPoolExecutor(2) as pool:
        rollups = pool.map(partial(write_rollups, snapshot), runs_due(snapshot, now_ms=10**14))
        step.ledger.commit(snapshot, Change([file for written in rollups for file in written]))


def _slots(calls, rows_max, days=DAYS):
    """Equal stretches of time, each with the number of its first call and its count."""
    per_day = -(-calls // (days * rows_max))
    count = days * per_day
    for index in range(count):
        first, end = calls * index // count, calls * (index + 1) // count
        if end > first:
            yield first, end - first, to_microseconds(START) + index * DAY_US // per_day, DAY_US // per_day


def _table(first, count, start_us, span_us):
    random = np.random.default_rng(first)
    tenant = (random.random(count) ** 1.5 * len(TENANTS)).astype(np.int64)
    node, model = random.integers(len(NODES), size=count), random.integers(len(MODELS), size=count)
    remote = np.array(PROVIDERS)[model] != "local"
    outcome = random.choice(3, count, p=[0.97, 0.01, 0.02])
    streamed = random.random(count) < 0.8
    input_tokens = random.lognormal(7.3, 1.0, count).astype(np.int64) + 1
    cached_tokens = (input_tokens * random.random(count) * (random.random(count) < 0.6)).astype(np.int64)
    output_tokens = random.lognormal(4.2, 0.8, count).astype(np.int64) + 1
    concurrency = 1 + 3 * random.random(count)
    prompt_tps = (2500 + 100 * node) * random.lognormal(0, 0.25, count)
    decode_tps = (70 - 8 * model + node) / concurrency**0.3 * random.lognormal(0, 0.12, count)
    prompt_ms, decode_ms = (input_tokens - cached_tokens) / prompt_tps * 1000, output_tokens / decode_tps * 1000
    ended_us = start_us + np.sort(random.integers(span_us, size=count))
    fingerprint = random.integers(2**63, size=count)
    retry = np.flatnonzero(outcome[:-5] > 0)[::2] + 5
    for inherited in (fingerprint, tenant, model, remote):
        inherited[retry] = inherited[retry - 5]
    job = (first + np.arange(count)) // 2_000 * len(TENANTS) + tenant
    columns = {
        "id": _hex(random.integers(2**63, size=2 * count), count),
        "node": pa.array(NODES).take(node),
        "provider": pa.array(PROVIDERS).take(model),
        "model": pa.array(MODELS).take(model),
        "tenant": pa.array(TENANTS).take(tenant),
        "job": pc.binary_join_element_wise("job-", pa.array(job).cast(pa.string()), ""),
        "outcome": pa.array(["ok", "error", "cancelled"]).take(outcome),
        "status": np.where(outcome == 1, 500, 200),
        "streamed": streamed,
        "sent_at": ended_us - ((prompt_ms + decode_ms) * 1000).astype(np.int64),
        "ended_at": ended_us,
        "input_tokens": input_tokens,
        "cached_tokens": cached_tokens,
        "output_tokens": output_tokens,
        "tokens_estimated": outcome == 2,
        "locality": pc.if_else(remote, "remote", "local"),
        "credential": pc.if_else(remote, "openai-1", pa.scalar(None, pa.string())),
        "fingerprint": _hex(fingerprint, count),
        "attempt": np.bincount(retry, minlength=count),
        "queued_ms": random.lognormal(1.5, 1.5, count).round(1),
        "first_token_ms": pa.array((prompt_ms + 15).round(1), mask=~streamed),
        "prompt_ms": prompt_ms.round(1),
        "decode_ms": decode_ms.round(1),
        "prompt_tps": prompt_tps.round(1),
        "decode_tps": decode_tps.round(1),
        "source": pc.if_else(remote, "stream", "server"),
        "concurrency": concurrency.round(2),
    }
    schema = pa.schema(sent_columns(CALL))
    return pa.table({field.name: columns.get(field.name, pa.nulls(count, field.type)) for field in schema}, schema)


def _with_labels(calls):
    """Each user is of one tenant, and some call far more than others. Each call has a project and an environment."""
    count, random = len(calls), np.random.default_rng(calls["ended_at"][0].value)
    tenant = pc.index_in(calls["tenant"], pa.array(TENANTS)).to_numpy()
    user = (random.random(count) ** 2 * (USERS // len(TENANTS))).astype(np.int64) * len(TENANTS) + tenant
    project = random.integers(PROJECTS_PER_TENANT, size=count) * len(TENANTS) + tenant
    environment = random.choice(len(ENVIRONMENTS), count, p=[0.8, 0.15, 0.05])
    texts = pa.array([*ENVIRONMENTS, *(f"project-{number}" for number in range(project.max() + 1))])
    tags = pa.MapArray.from_arrays(
        np.arange(count + 1, dtype=np.int32) * 2,
        pa.array(["env", "project"]).take(np.tile([0, 1], count)),
        texts.take(np.column_stack([environment, project + len(ENVIRONMENTS)]).ravel()),
    )
    users = pc.binary_join_element_wise("user-", pa.array(user).cast(pa.string()), "")
    return with_column(with_column(calls, "user", users), "tags", tags)


def _hex(numbers, count):
    digits = numbers.tobytes().hex().encode()
    return pa.Array.from_buffers(pa.binary(len(digits) // count), count, [None, pa.py_buffer(digits)]).cast(pa.string())


if __name__ == "__main__":
    print(ledger_of(int(sys.argv[1])).data)
