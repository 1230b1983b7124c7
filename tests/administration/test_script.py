"""A platform engineer's script, which has only HTTP and an admin's key."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.proxies import ScriptedServer, in_background
from tests.support.sites import Site

TEAMS = [f"team-{number}" for number in range(1, 16)]


@contextlib.asynccontextmanager
async def model_server():
    async with ScriptedServer(models=("small", "large")) as server:
        yield server


def set_up(api, team):
    """Gives the secret of the team's key."""
    price = {"provider": "local", "model": "small", "tenant": team, "rates": {"per_million_input": "100"}}
    replies = [
        api.post("/v1/prices", json=price),
        api.put("/v1/budgets", json={"tenant": team, "per": "month", "limit": "500"}),
        api.patch(f"/v1/tenants/{team}", json={"models": ["small"], "rpm": 1}),
        api.post("/v1/keys", json={"tenant": team, "name": "ci", "expires": "90d"}),
    ]
    return [reply.raise_for_status().json() for reply in replies][-1]["secret"]


@pytest.mark.timeout(240)
def test_it_sets_up_fifteen_teams_and_the_audit_names_its_key(tmp_path):
    site = Site(tmp_path)
    admin = site.run("key", "create", "--role", "admin").stdout.strip()
    with (
        in_background(model_server()) as server,
        site.up(server.url) as up,
        httpx.Client(base_url=up.api_url, headers={"Authorization": f"Bearer {admin}"}, timeout=60) as api,
        httpx.Client(base_url=up.proxy_url, timeout=60) as proxy,
    ):

        def call(secret, model):
            chat = {"model": model, "max_tokens": 5, "messages": [{"role": "user", "content": "Hello"}]}
            return proxy.post("/v1/chat/completions", json=chat, headers={"x-api-key": secret}).status_code

        def rows(route):
            return api.get(f"/v1/{route}").raise_for_status().json()["data"]

        def set_up_and_call(team):
            secret = set_up(api, team)
            # With no wait: what got a 200 is in force.
            assert [call(secret, model) for model in ("large", "small", "small")] == [403, 200, 429]
            return secret

        with ThreadPoolExecutor(5) as threads:
            secrets = list(threads.map(set_up_and_call, TEAMS))

        changes = rows("audit")[2:]
        assert Counter(change["type"] for change in changes) == Counter(
            ["price", "budget", "tenant_limits", "key"] * 15
        )
        assert {change["actor"] for change in changes} == {admin[:13]}
        assert {row["tenant"]: row["rpm"] for row in rows("tenants")} == dict.fromkeys(TEAMS, 1)
        # Ten tokens each, at 100 a million.
        up.wait_until(lambda: [float(row["spent"]) for row in rows("budgets")] == [0.001] * len(TEAMS))

        assert set_up(api, TEAMS[0]) == secrets[0]
        assert len(rows("audit")) == 2 + len(changes)
        api.delete(f"/v1/keys/{secrets[0][:13]}").raise_for_status()
        assert call(secrets[0], "small") == 401
