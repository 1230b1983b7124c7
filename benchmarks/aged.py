"""A ledger as one node leaves it that has served calls for years, up to this moment."""

import os
import platform
import shutil
import time
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa

from benchmarks.traffic import _table
from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.events.prices import Price
from fleetmeter_core.settings import Settings
from fleetmeter_core.spool_counts import SpoolCount
from fleetmeter_streams.forget import with_column
from fleetmeter_streams.price import price
from fleetmeter_streams.step import Sender, Step
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.kinds import schema_id, spool_count
from fleetmeter_warehouse.ledger import Change
from tests.support.services.downloads import cached

NODE = platform.node()
# A day has as many files with few calls as with a call a second, and nothing that runs by itself reads further back.
FULL_DAYS = 16
SECONDS_OF_EARLIER_DAYS = 20
# The log is kept for half an hour.
LOGGED_COMMITS = 1_800


def begin(data_dir, model):
    """A ledger with a price and a cost for the node, so that calls are priced and their GPU time is split."""
    step, since = Step(Settings(data=str(data_dir))), datetime(2020, 1, 1, tzinfo=UTC)
    rates = Price(id="price", provider="local", model=model, valid_from=since, per_second=Decimal("0.0004"))
    cost = NodeCost(id="cost", node=NODE, valid_from=since, per_gpu_hour=Decimal("4.40"))
    step.store([encode_lines([rates, cost])], Sender.named("benchmark"))
    return step


def age(data_dir, model, days):
    """Put a ledger there that has that many past days, and today's calls so far."""
    now_us = time.time_ns() // 1000
    today = now_us // DAY_US

    def build(folder):
        _add_days(begin(folder, model), model, range(today - days, today), today * DAY_US)

    past = cached(f"aged-{days}-{today}-{model}-{NODE}-{schema_id()}", build)
    shutil.copytree(past / "ledger", data_dir / "ledger", copy_function=os.link)
    step = Step(Settings(data=str(data_dir)))
    _add_days(step, model, [today], now_us)
    for _ in range(LOGGED_COMMITS):
        step.ledger.commit(step.ledger.snapshot(), Change(positions={"benchmark": 0}))
    step.publish()


def calls_of(model, start_us, span_us, count):
    calls = _table(start_us, count, start_us, span_us)
    for name, value in {"node": NODE, "provider": "local", "model": model, "locality": "local"}.items():
        calls = with_column(calls, name, pa.repeat(value, count))
    return with_column(calls, "credential", pa.nulls(count, pa.string()))


def _add_days(step, model, days, until_us):
    snapshot, files = step.ledger.snapshot(), []
    for day in days:
        start_us, span_us = day * DAY_US, min(DAY_US, until_us - day * DAY_US)
        if until_us - start_us > FULL_DAYS * DAY_US:
            start_us, span_us = start_us + DAY_US // 2 + 60 * 10**6, SECONDS_OF_EARLIER_DAYS * 10**6
        count = span_us // 10**6 + 1
        calls = calls_of(model, start_us, span_us, count)
        files += rewrite_calls(snapshot.store, price(calls, snapshot.price_book), compacted=True)
        numbered = SpoolCount(NODE, NODE, start_us, 0, count, start_us, start_us + span_us - 1, True)
        files += snapshot.store.write(spool_count.KIND, spool_count.count_rows([numbered]), compacted=True)
    step.ledger.commit(snapshot, Change(files))
    step.settle()
