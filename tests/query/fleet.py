"""Four days of calls around Europe's clock change of 25 October 2026, in compacted and loose files that overlap."""

import random
from datetime import timedelta
from unittest import mock

from click.testing import CliRunner
from fastapi.testclient import TestClient

from fleetmeter.cli import main
from fleetmeter_api.app import create_app
from fleetmeter_streams import maintenance
from fleetmeter_warehouse.kinds import call as call_kind
from tests.support.books import Books, call, price, timing, utc

START = utc("2026-10-23T00:00")
LENGTH = timedelta(days=4)
TENANTS = ["acme", "globex", 'o\'brien "&" <co>']


def events(seed, count):
    choose, labels = random.Random(seed), random.Random(-seed - 100)
    for _ in range(count):
        ended_at = START + LENGTH * choose.random()
        if choose.random() < 0.2:
            # Right on the quarter hours, where ranges and buckets begin, and in ties.
            ended_at = ended_at.replace(minute=choose.choice([0, 15, 30, 45]), second=0, microsecond=0)
        provider, model = choose.choice([("local", "smol"), ("local", "big"), ("cloud", "unpriced")])
        made = call(
            tenant=choose.choice(TENANTS),
            job=choose.choice([None, "nightly", "chat", "Review-7"]),
            user=labels.choice([None, "ada", "=bob"]),
            key_id=labels.choice([None, "fm_1"]),
            upstream=labels.choice([None, "llama"]),
            tags=labels.choice([None, {"project": "atlas"}, {"env": "prod", "project": "o'hare"}, {"Project": "x"}]),
            node=choose.choice(["gpu-1", "gpu-2"]),
            provider=provider,
            model=model,
            outcome=choose.choice(["ok", "ok", "ok", "error"]),
            sent_at=choose.choice([None, *[ended_at - timedelta(seconds=choose.uniform(0, 9))] * 9]),
            ended_at=ended_at,
            input_tokens=choose.randrange(100, 5_000),
            cached_tokens=choose.choice([None, 0, 64]),
            output_tokens=choose.choice([None, *[choose.randrange(500)] * 9]),
        )
        yield made
        yield timing(
            made,
            queued_ms=choose.choice([0, choose.lognormvariate(1, 2)]),
            first_token_ms=choose.choice([None, choose.lognormvariate(5, 1)]),
            decode_tps=choose.uniform(5, 90) if provider == "local" else None,
            concurrency=choose.uniform(1, 4),
        )


def compaction(books):
    small_groups = mock.patch.dict(vars(call_kind.KIND), rows_per_group=100)
    with mock.patch.object(maintenance, "QUIET_MS", 0), small_groups:
        books.step.settle()


def stored_fleet(folder):
    books = Books(folder)
    books.store(price(per_second="0.0004"), price(model="big", per_million_input="3.1", per_million_output="15"))
    books.store(*events(1, 3_000))
    compaction(books)
    books.store(*events(2, 300))
    assert {file.compacted for file in books.snapshot().files("call")} == {True, False}
    return books


def client_of(books):
    return TestClient(create_app(books.settings), base_url="http://127.0.0.1")


def get(client, route, **parameters):
    answer = client.get(f"/v1/{route}", params={name: value for name, value in parameters.items() if value is not None})
    assert answer.status_code == 200, answer.text
    return answer.json()


def command(books, *arguments, **options):
    """Run a command in this process."""
    return CliRunner().invoke(main, ["--data", books.settings.data, *arguments], catch_exceptions=False, **options)
