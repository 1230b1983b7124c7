import asyncio
import json
from datetime import UTC, datetime, timedelta
from io import BytesIO
from zipfile import ZipFile

import pyarrow.parquet as pq
import pytest
from fastapi import HTTPException
from fastapi.testclient import TestClient

from fleetmeter_api import auth
from fleetmeter_api.app import create_app
from fleetmeter_core.coordination import HEARTBEAT_PATH, IN_FORCE_PATH, RESERVATION_PATH
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_core.keys import check_may_listen
from fleetmeter_core.policy import Holder, policy_of
from fleetmeter_producers.proxy.admission import Admission
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.support.books import Books, call, mint_key, ndjson, price, timing
from tests.support.fleets import budget, remote
from tests.support.proxies import CHAT, RunningProxy, ScriptedServer, eventually, proxy_settings

RECENTLY = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=5)
OTHERS_REFUSED = dict.fromkeys(("read-only", "tenant", "tenant-admin", "rival"), 403)


def traffic(tenant, tokens):
    """Every name of it has the tenant's in it."""
    names = {name: f"{tenant}-{name}" for name in ("node", "model", "job", "fingerprint")} | {"tenant": tenant}
    events = [
        price(model=names["model"], tenant=tenant, per_second="1"),
        budget("5", tenant=tenant, job=names["job"]),
        {"type": "node_cost", "node": names["node"], "per_gpu_hour": "2", "valid_from": RECENTLY},
        {"type": "throttle", "id": tenant, "status": 429, "ended_at": RECENTLY}
        | {"node": names["node"], "provider": f"{tenant}-cloud", "credential": f"{tenant}-credential"},
    ]
    for number in range(30):
        times = {"sent_at": RECENTLY + timedelta(seconds=number), "ended_at": RECENTLY + timedelta(seconds=number + 1)}
        outcome = "ok" if number % 2 else "error"
        one = call(id=f"{tenant}-{number}", input_tokens=tokens, output_tokens=9, outcome=outcome, **names, **times)
        events += [one, timing(one, queued_ms=900, first_token_ms=100, prompt_tps=500, decode_tps=9, concurrency=2)]
    return events


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("keyed"))
    keys = {role: mint_key(role) for role in ("admin", "read-only", "node")}
    keys |= {role: mint_key(role, tenant="acme") for role in ("tenant", "tenant-admin")}
    keys["rival"] = mint_key("tenant", tenant="rival")
    result = books.store(*traffic("acme", 1000), *traffic("rival", 7_777_777), *(key for key, _ in keys.values()))
    assert not result.rejects
    with TestClient(create_app(books.settings)) as client:
        client.books = books
        client.keys = {role: {"Authorization": f"Bearer {secret}"} for role, (_, secret) in keys.items()}
        yield client


def readable(reply):
    if reply.content.startswith(b"PAR1"):
        return str(pq.read_table(BytesIO(reply.content)).to_pylist())
    if reply.content.startswith(b"PK"):
        archive = ZipFile(BytesIO(reply.content))
        return str([archive.read(name) for name in archive.namelist()])
    return reply.content.decode(errors="replace") + str(reply.headers)


def requests_to_every_route(app):
    """Each documented GET as it is, and then with each value that one of its parameters is known to take."""
    known = {"month": [f"{RECENTLY:%Y-%m}"], "by": ["tenant", "node", "model", "job"], "tenant": ["rival", ""]}
    known |= {name: [f"rival-{name}"] for name in ("node", "model", "job")} | {"id": ["rival-1"], "history": ["true"]}
    for path, operations in app.openapi()["paths"].items():
        if "get" not in operations:
            continue
        parameters = {parameter["name"]: parameter for parameter in operations["get"].get("parameters", [])}
        needed = {name: known[name][0] for name, parameter in parameters.items() if parameter["required"]}
        needed |= {"month": known["month"][0]} if "month" in parameters else {}
        yield path.format(**needed), needed
        for name, parameter in parameters.items():
            choices = [schema.get("enum", []) for schema in parameter["schema"].get("anyOf", [parameter["schema"]])]
            for value in (*known.get(name, ()), *(choice for listed in choices for choice in listed)):
                yield path.format(**needed), needed | {name: value}


@pytest.mark.parametrize("role", ["tenant", "tenant-admin"])
def test_no_route_shows_a_tenants_key_anything_of_another_tenant(keyed, role):
    shown_own = set()
    for path, query in requests_to_every_route(keyed.app):
        reply = keyed.get(path, params=query, headers=keyed.keys[role])
        text = readable(reply)
        assert reply.status_code < 500, (path, query)
        assert "7777777" not in text and "233333310" not in text and "233363310" not in text, (path, query)
        # An answer may repeat the name that was asked for.
        asked = [value for value in query.values() if str(value).startswith("rival-")]
        assert "rival" not in (text.replace(asked[0], "") if asked else text), (path, query)
        if "acme" in text and reply.status_code == 200:
            shown_own.add(path)
    assert shown_own >= {"/v1/usage", "/v1/calls", "/v1/budgets", "/v1/statement"}
    assert "233333310" in keyed.get("/v1/usage?by=tenant", headers=keyed.keys["read-only"]).text


def test_no_route_shows_data_without_a_key_or_to_a_node(keyed):
    for path, query in dict(reversed(list(requests_to_every_route(keyed.app)))).items():
        for headers in ({}, {"Authorization": "Bearer fm_guess"}, keyed.keys["node"]):
            reply = keyed.get(path, params=query, headers=headers)
            assert reply.status_code in (401, 403) or not path.startswith("/v1/"), path
            assert "acme" not in readable(reply), path


@pytest.mark.parametrize("path", [HEARTBEAT_PATH, RESERVATION_PATH, IN_FORCE_PATH])
def test_only_nodes_and_admins_talk_to_the_coordinator(keyed, path):
    callers = keyed.keys | {"nobody": {}, "another folder": {"Authorization": "Bearer fm_folder_0"}}
    found = {role: keyed.post(path, content=b"[", headers=headers).status_code for role, headers in callers.items()}
    assert found == OTHERS_REFUSED | {"admin": 400, "node": 400, "nobody": 401, "another folder": 401}


def test_who_may_send_which_events(keyed):
    def statuses(event):
        return {
            role: keyed.post("/v1/events", content=ndjson(event), headers=key).status_code
            for role, key in keyed.keys.items()
        }

    assert statuses(call(job='a "type":"price" job')) == OTHERS_REFUSED | {"admin": 202, "node": 202}
    assert statuses(budget("9", tenant="new")) == OTHERS_REFUSED | {"admin": 202, "node": 403}


@pytest.mark.parametrize(
    "start",
    [
        rb'{"type" :	"budget"',
        rb'{"\u0074ype":"bu\u0064g\u0065t"',
        rb'{"type":"call","type":"budget"',
        rb'{"type":"budget","type":"call"',
        rb'{"type":"call"}{"type":"budget"',
        b'\xef\xbb\xbf{"type":\r"budget"',
        b'{"type":\n"budget"',
        b'{"type":"Budget"',
        b'{"Type":"budget"',
        b'{"type":["budget"]',
    ],
)
def test_however_a_node_spells_a_control_event_none_is_stored(keyed, start):
    body = ndjson(call(), start + b',"tenant":"forged","limit":"1"}')
    assert keyed.post("/v1/events", content=body, headers=keyed.keys["node"]).status_code in (202, 403)
    drain(keyed.books.step, lambda: spool_partitions(keyed.books.settings.spool_dir))
    assert "forged" not in policy_of(keyed.books.snapshot()).budgets_by_tenant


def test_a_node_cannot_send_any_type_of_control_event():
    for name in CONTROL_TYPES:
        with pytest.raises(HTTPException):
            auth.check_may_send(Holder("node"), json.dumps({"type": name}).encode())


def test_no_view_holds_a_keys_hash(keyed):
    key, _ = mint_key("admin")
    keyed.books.store(key, {"type": "key", "role": "nonsense", "digest": key.digest})
    for (view,) in keyed.books.rows("SELECT view_name FROM duckdb_views() WHERE NOT internal"):
        assert not keyed.books.value(f"SELECT count(*) FROM {view} AS row WHERE row::TEXT LIKE '%{key.digest}%'")


PAGES = [
    {"Origin": "https://example.com"},
    {"Origin": "null"},
    {"Origin": "http://127.0.0.1:3000"},
    {"Sec-Fetch-Site": "cross-site"},
    {"Host": "rebound.example.com:8400"},
    {"Host": "127.0.0.1.example.com", "Origin": "http://127.0.0.1.example.com", "Sec-Fetch-Site": "same-origin"},
]


async def test_a_web_page_cannot_use_a_keyless_proxy_or_api(fleet, server):
    proxy = await fleet.add_proxy(server.url)
    targets = [
        ("POST", f"{proxy.url}/v1/chat/completions"),
        ("GET", f"{proxy.url}/v1/models"),
        ("GET", f"{proxy.url}/metrics"),
    ]
    targets += [
        ("GET", f"{fleet.url}/v1/budgets"),
        ("POST", f"{fleet.url}/v1/events"),
        ("POST", fleet.url + HEARTBEAT_PATH),
    ]
    for method, url in targets:
        for headers in PAGES:
            async with fleet.http.request(method, url, headers=headers, json=CHAT) as reply:
                assert reply.status == 403, (url, headers)
    assert server.received == []
    dashboard = {"Origin": fleet.url, "Sec-Fetch-Site": "same-origin"}
    async with fleet.http.get(f"{fleet.url}/v1/budgets", headers=dashboard) as reply:
        assert reply.status == 200


async def test_nothing_listens_beyond_loopback_without_keys(tmp_path):
    with pytest.raises(FleetmeterError, match="without keys"):
        await Admission(proxy_settings(tmp_path, proxy={"host": "0.0.0.0"})).start()
    with pytest.raises(FleetmeterError, match="without keys"):
        auth.check_listening("10.0.0.1", Books(tmp_path).ledger)
    check_may_listen("0.0.0.0", keyed=True)


@pytest.mark.catalog
async def test_a_key_names_the_tenant_until_it_is_revoked_and_the_door_then_stays_shut(fleet, server):
    # It shares the API's data folder, as under `up`, and so needs no setting and no key of its own.
    async with RunningProxy(fleet.books.settings.data, server.url) as proxy:
        await eventually(lambda: proxy.admission.link.in_touch)
        key, secret = mint_key("tenant", tenant="acme")
        await fleet.decide(key)
        admin = await fleet.key("admin")
        answers = [await fleet.chat(proxy, key=sent, tenant="forged") for sent in (secret, None, "wrong", admin)]
        assert [answer.status for answer in answers] == [200, 401, 401, 403]
        assert (await fleet.chat(proxy, headers={"x-api-key": secret, "Origin": "https://example.com"})).status == 200
        assert [call["tenant"] for call in proxy.calls()] == ["acme", "acme"]

        # Stored as a worker stores it, with nobody to hurry the coordinator.
        fleet.books.store(KeyRevocation(key_id=key.id), KeyRevocation(key_id=admin.rpartition("_")[0]))
        while (await fleet.chat(proxy, key=secret)).status != 401:
            await asyncio.sleep(0.05)
    await fleet.stop_coordinator()
    async with RunningProxy(fleet.books.settings.data, server.url) as proxy:
        assert [(await fleet.chat(proxy, key=sent)).status for sent in (secret, None)] == [401, 401]
    stored = b"".join(path.read_bytes() for path in fleet.folder.rglob("*") if path.is_file())
    assert secret.encode() not in stored


async def test_a_data_rule_forbids_other_providers_and_sends_them_nothing(fleet, server):
    async with ScriptedServer(models=["gpt"]) as cloud, ScriptedServer(models=["claude"]) as another:
        proxy = await fleet.add_proxy(server.url, remote(cloud))
        await fleet.add_proxy(remote(another, name="another"))
        for providers, expected in (([], [200, 403, 403]), (["another"], [200, 403, 200])):
            await fleet.decide({"type": "data_rule", "tenant": "acme", "providers": providers})
            assert [(await fleet.chat(proxy, model=name)).status for name in ("sim", "gpt", "claude")] == expected
        headers = {"X-Fleetmeter-Tenant": "acme"}
        async with fleet.http.post(
            f"{proxy.url}/v1/messages/count_tokens", json={"model": "gpt"}, headers=headers
        ) as reply:
            assert reply.status == 403
        assert (cloud.received, len(another.received)) == ([], 1)
        await fleet.decide({"type": "data_rule", "tenant": "acme", "providers": None})
        assert (await fleet.chat(proxy, model="gpt")).status == 200


async def test_a_proxy_whose_node_key_is_revoked_stops_serving_and_a_wiped_ledger_opens_no_door(
    fleet, server, monkeypatch
):
    monkeypatch.setenv("FLEETMETER_NODE_KEY", node_key := await fleet.key("node"))
    key = await fleet.key(tenant="acme")
    proxy = await fleet.add_proxy(server.url)
    assert (await fleet.chat(proxy, key=key)).status == 200

    await fleet.stop_coordinator()
    real, fleet.books = fleet.books, Books(fleet.folder / "wiped")
    await fleet.start_coordinator()
    await eventually(lambda: "has no keys" in str(proxy.admission._heartbeats.trouble))
    assert [(await fleet.chat(proxy, key=sent)).status for sent in (key, None)] == [200, 401]

    await fleet.stop_coordinator()
    fleet.books = real
    await fleet.decide(KeyRevocation(key_id=node_key.rpartition("_")[0]))
    await fleet.start_coordinator()
    await eventually(lambda: not proxy.admission.link.knows_policy)
    assert (await fleet.chat(proxy, key=key)).status == 503
