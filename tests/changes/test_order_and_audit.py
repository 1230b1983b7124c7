"""A later change wins whatever the clocks say, and each is on record."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from fleetmeter_control.operations.budgets import set_budget
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import node_cost_at
from fleetmeter_core.price_book import Scope
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.query.fleet import client_of
from tests.support.books import call, mint_key, ndjson, price
from tests.support.fleets import budget


@pytest.fixture(params=[timedelta(hours=2), timedelta(days=300)], ids=["2 hours", "300 days"])
def fast(request):
    return datetime.now(UTC) + request.param


def limits(cli):
    return [Decimal(row["limit"]) for row in cli.rows("budget list")]


def test_budgets_and_rules_from_a_fast_clock_can_be_changed(cli, fast):
    rule = {"type": "data_rule", "tenant": "acme", "providers": ["openai"], "set_at": fast}
    assert not cli.books.store(budget("1000", set_at=fast), rule).rejects
    cli("budget set --tenant acme --limit 5")
    assert limits(cli) == [5]
    cli("budget remove --tenant acme")
    assert limits(cli) == []
    assert "local models only" in cli("tenant acme --data local")
    cli.books.store(budget("7"))
    assert limits(cli) == [7]
    made_at = [datetime.fromisoformat(row["made_at"]) for row in cli.rows("audit --type budget")]
    assert [time <= datetime.now(UTC) for time in made_at] == [False, True, True, True]


def test_a_price_or_a_cost_that_a_fast_clock_dated_now_does_not_come_back(cli, fast):
    cost = {"type": "node_cost", "node": "n", "per_gpu_hour": "9", "valid_from": fast, "set_at": fast}
    cli.books.store(price(per_second="9", valid_from=fast, set_at=fast), cost)
    for amount in (2, 3):
        cli(f"provider model local smol --per-second {amount}")
        cli(f"node n --per-gpu-hour {amount}")
        snapshot = cli.books.snapshot()
        for at in (datetime.now(UTC), fast + timedelta(hours=1)):
            assert snapshot.price_book.price_at(Scope("local", "smol"), at).per_second == amount
            assert node_cost_at(snapshot.controls(NodeCost), "n", at).per_gpu_hour == amount


def test_one_that_was_scheduled_stays(cli):
    later = datetime.now(UTC) + timedelta(days=40)
    for command in ("provider model local smol --per-second", "node n --per-gpu-hour"):
        cli(f"{command} 9 --from {later.date()}")
        cli(f"{command} 2")
    snapshot = cli.books.snapshot()
    assert snapshot.price_book.price_at(Scope("local", "smol"), later).per_second == 9
    assert node_cost_at(snapshot.controls(NodeCost), "n", later).per_gpu_hour == 9


def test_events_that_state_their_order_keep_it_however_they_arrive(cli):
    cli.books.store(budget("2", set_at="2026-12-02T00:00:00Z"))
    cli.books.store(budget("1", set_at="2026-12-01T00:00:00Z"))
    assert limits(cli) == [2]


def test_changes_at_once_form_one_chain(cli):
    settings = cli.books.settings

    def set_to(limit):
        with LedgerWriter(settings, f"actor-{limit}") as writer:
            set_budget(writer, tenant="acme", limit=Decimal(limit))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(set_to, range(8)))
    rows = cli.rows("audit --type budget")
    assert len(rows) == 8
    assert [row["before"] for row in rows] == [None, *(row["after"] for row in rows[:-1])]
    assert limits(cli) == [Decimal(json.loads(rows[-1]["after"])["limit"])]


def test_the_audit_has_each_commands_actor_reason_and_values(cli, monkeypatch):
    monkeypatch.setenv("FLEETMETER_ACTOR", "finance-lead")
    cli.write("u.csv", "ended_at,tenant,node,provider,model\n2026-11-05T10:00Z,acme,n,local,smol\n")
    secret = cli("key create --tenant acme --reason r").strip()
    for command in (
        f"key revoke {secret}",
        "budget set --tenant acme --limit 5",
        "budget remove --tenant acme",
        "tenant acme --data local",
        "provider model local smol --per-second 1 --from 2026-11-01",
        "provider model local smol --per-second 2 --from 2026-11-15",
        "node n --per-gpu-hour 1 --from 2026-11-01",
        "import u.csv",
        "import u.csv --undo",
        "billing set --issuer Platform",
        "node n --model big --gpus 0.5",
        "close 2026-11",
    ):
        cli(f"{command} --reason r")
    first, *rows = cli.rows("audit")
    assert (first["type"], first["actor"]) == ("billing", "settings")
    assert {(row["actor"], row["reason"]) for row in rows} == {("finance-lead", "r")}
    assert len({row["type"] for row in rows}) == 11
    lifted = cli.rows("audit --type budget")[-1]
    assert (lifted["subject"], lifted["before"], lifted["after"]) == (
        "tenant=acme per=total",
        '{"limit":"5"}',
        '{"limit":null}',
    )
    assert json.loads(cli.rows("audit --search smol")[-1]["before"])["per_second"] == "1"
    assert secret not in cli("audit") and "digest" not in cli("audit")
    assert cli.books.value("SELECT count(*) FROM audit") == len(rows) + 1


@pytest.mark.parametrize(
    "command",
    [
        "budget set --tenant acme --limit 5",
        "tenant acme --data local",
        "node n --per-gpu-hour 1 --from 2026-11-01",
        "provider model local smol --per-second 1 --from 2026-11-01",
        "key revoke {key}",
    ],
)
def test_a_command_with_no_effect_says_so(cli, command):
    command = command.format(key=cli("key create --role admin").strip())
    assert "nothing changed" not in cli(command)
    before = cli.rows("audit")
    assert "nothing changed" in cli(command)
    assert cli.rows("audit") == before


@pytest.mark.parametrize(
    "change",
    [
        {"type": "key", "role": "admin", "digest": "0" * 64, "ends_at": "2026-01-01T00:00:00Z"},
        price(tiers=[{"above_input_tokens": 5, "ends_at": 1}]),
    ],
)
def test_an_unknown_field_in_a_change_is_refused(cli, change):
    books = cli.books
    with client_of(books) as api:
        answer = api.post("/v1/events", content=ndjson(call(), change))
    assert answer.status_code == 422
    assert answer.json()["detail"].startswith("line 2: ") and "unknown field `ends_at`" in answer.json()["detail"]
    assert not spool_partitions(books.settings.spool_dir)
    [reject] = books.store(change).rejects
    assert "unknown field `ends_at`" in reject.reason


def test_a_change_over_http_has_its_keys_id_as_its_actor_and_counts_once_if_the_spool_repeats_it(cli):
    books, (key, secret) = cli.books, mint_key("admin")
    books.store(key)
    with client_of(books) as api:
        api.headers["Authorization"] = f"Bearer {secret}"
        assert (
            api.post("/v1/events", content=ndjson(budget("1.5", actor="someone else", reason="why"))).status_code == 202
        )
        [partition] = spool_partitions(books.settings.spool_dir)
        [record] = partition.read(0, 2**20).records
        drain(books.step, lambda: [partition])
        cli("budget set --tenant acme --limit 5")
        assert books.store(record.strip()).repeated == 1
        first, _ = api.get("/v1/audit?type=budget").json()["data"]
    assert (first["actor"], first["reason"], first["after"]) == (key.id, "why", '{"limit":"1.5"}')
    assert limits(cli) == [5]
