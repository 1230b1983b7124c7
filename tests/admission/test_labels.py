"""The key, the user, the tags and the upstream of calls through real proxies."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from fleetmeter_control.coordinator.fleet import POLICY_REPEAT_S, Addresses
from fleetmeter_control.coordinator.fleet import Fleet as Proxies
from fleetmeter_core.coordination import Heartbeat
from fleetmeter_core.settings.admission import AimdSettings
from tests.query.fleet import command
from tests.support.books import call, mint_key, price
from tests.support.fleets import budget, statuses

USER, TAGS = "X-Fleetmeter-User", "X-Fleetmeter-Tags"


@pytest.mark.parametrize(
    ("headers", "body", "user"),
    [
        ({USER: "from-header"}, {"user": "from-body"}, "from-header"),
        ({}, {"user": "ada", "safety_identifier": "hash"}, "ada"),
        ({}, {"user": None, "safety_identifier": "hash"}, "hash"),
        ({}, {"user": 42}, "42"),
        ({}, {"user": " ", "metadata": {"user_id": "anthropic", "other": [1]}}, "anthropic"),
        ({}, {"user": "x" * 600}, "x" * 512),
        ({}, {"user": ["a"], "metadata": "text"}, None),
    ],
)
async def test_where_the_user_comes_from(fleet, server, headers, body, user):
    proxy = await fleet.add_proxy(server.url)
    assert (await fleet.chat(proxy, headers=headers, **body)).status == 200
    assert proxy.calls()[0].get("user") == user


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ("atlas", "'atlas' is not NAME=VALUE"),
        ("my project=atlas", "is not a tag's name"),
        ("a=1,a=2", "has two values"),
        ("a=", "1 to 256 characters"),
        (f"a={'x' * 257}", "1 to 256 characters"),
        (",".join(f"t{number}=x" for number in range(21)), "a call may have 20"),
    ],
)
async def test_bad_tags_are_refused_before_any_server_is_asked(fleet, server, tags, cause):
    answer = await fleet.chat(await fleet.add_proxy(server.url), headers={TAGS: tags})
    assert (answer.status, cause in answer.message, server.received) == (400, True, [])


async def test_the_keys_own_labels_win_also_on_a_peer_and_reports_agree_with_plain_sql(fleet, server, monkeypatch):
    (own, own_secret), (shared, shared_secret), (_, admin_secret) = keys = (
        mint_key("tenant", tenant="acme", user="ada", tags={"project": "atlas"}),
        mint_key("tenant", tenant="acme"),
        mint_key("admin"),
    )
    await fleet.decide(*(key for key, _ in keys), price(model="sim", per_million_input=1000))
    monkeypatch.setenv("FLEETMETER_NODE_KEY", admin_secret)
    front, serving = await fleet.add_proxy(), await fleet.add_proxy({"url": server.url, "name": "llama"})
    claimed = {USER: "bob", TAGS: "project=borealis, env=prod"}
    for proxy in (front, serving):
        calls = [
            *fleet.begin(2, proxy, key=own_secret, headers=claimed),
            *fleet.begin(1, proxy, key=shared_secret, headers=claimed),
        ]
        assert await statuses([*calls, *fleet.begin(1, proxy, key=shared_secret)]) == [200] * 4
    fleet.book()

    assert fleet.books.rows("SELECT key_id, user, tags, upstream, count(*) FROM calls GROUP BY ALL ORDER BY user") == [
        (own.id, "ada", {"env": "prod", "project": "atlas"}, "llama", 4),
        (shared.id, "bob", {"env": "prod", "project": "borealis"}, "llama", 2),
        (shared.id, None, None, "llama", 2),
    ]
    by_sql = fleet.books.rows("SELECT user, tags['project'], count(*), sum(cost) FROM calls GROUP BY ALL ORDER BY ALL")
    printed = await asyncio.to_thread(command, fleet.books, "usage", "--by", "user,tag.project", "--format", "json")
    for rows in (json.loads(printed.stdout), await fleet.get("/v1/usage?by=user,tag.project", admin_secret)):
        assert [(row["user"], row["tag.project"], row["calls"], Decimal(row["cost"])) for row in rows] == by_sql
    async with fleet.http.get(f"{serving.url}/metrics", headers={"x-api-key": admin_secret}) as reply:
        metrics = await reply.text()
    assert "fleetmeter_calls_total" in metrics
    assert not any(label in metrics for label in ("ada", "atlas", own.id))


async def test_a_running_coordinator_follows_a_change_of_zone(fleet):
    """The zones are 25 hours apart, so their days never have the same date, and begin an hour apart."""
    zones = [ZoneInfo("Pacific/Kiritimati"), ZoneInfo("Pacific/Pago_Pago")]
    midnights = [datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0) for zone in zones]
    between = max(midnights).astimezone(UTC) - timedelta(minutes=30)
    await fleet.decide(budget("5", per="day"), price(per_million_output=1), call(ended_at=between, output_tokens=10**6))
    for zone, midnight in zip(zones, midnights, strict=True):
        await fleet.decide({"type": "billing", "currency": "USD", "timezone": zone.key, "issuer": "x"})
        assert await fleet.balance() == (1 if midnight <= between else 0)


def test_a_proxy_that_never_reports_the_policys_version_is_not_sent_it_with_every_reply():
    proxies, heartbeat = Proxies(AimdSettings(), now=0), Heartbeat(proxy="p", policy_version="its own")
    proxies.answer(heartbeat, Addresses("127.0.0.1", "127.0.0.1"), 0)
    asked = [("v1", 0), ("v1", 0.01), ("v2", 0.02), ("v2", 0.5), ("v2", 0.03 + POLICY_REPEAT_S)]
    assert [proxies.needs_policy(heartbeat, *ask) for ask in asked] == [True, False, True, False, True]
