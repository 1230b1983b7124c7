"""Receivers and alerts through the command line and a running API."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from fleetmeter_api import alert_monitor
from tests.administration.apis import serving
from tests.support.books import Books, call, mint_key, price
from tests.support.fleets import budget
from tests.support.processes import wait_until
from tests.support.receivers import LoopbackReceiver


@pytest.fixture
def hook():
    with LoopbackReceiver() as receiver:
        yield receiver


@pytest.fixture
def admin(tmp_path, monkeypatch):
    monkeypatch.setattr(alert_monitor, "TICK_S", 0.05)
    monkeypatch.setattr(alert_monitor, "REST_MAX", timedelta())
    books, (key, secret) = Books(tmp_path / "fleetmeter-data"), mint_key("admin")
    books.store(key)
    with serving(books.settings, secret) as asker:
        asker.books = books
        yield asker


@pytest.mark.catalog
def test_a_receiver_is_added_tried_and_removed(cli, hook):
    secret = cli(f"alert add --url {hook.url} --name on-call").strip()
    assert cli(f"alert add --url {hook.url}").strip() == secret
    [row] = cli.rows("alert list")
    assert (row["url"], row["name"], row["format"]) == (hook.url, "on-call", "webhook")
    assert cli("alert test") == f"Receiver {row['id']} took the test alert.\n"
    assert Webhook(secret).verify(hook.taken[0].body, hook.taken[0].headers)["data"]["kind"] == "test"
    hook.answer = lambda body: (401, {})
    with pytest.raises(AssertionError, match=r"did not take it\. It answered 401\."):
        cli("alert test")
    cli(f"alert remove {row['id']}")
    assert cli.rows("alert list") == [] and "There is no receiver" in cli.error("alert", "test")
    assert not any(b"s3cret" in file.read_bytes() for file in cli.folder.rglob("*") if file.is_file())


def test_no_event_view_or_backup_has_a_url_or_a_secret(cli, hook):
    secret = cli(f"alert add --url {hook.url}").strip()
    cli(f"alert add --url {hook.url}-slack --slack")
    assert cli.rows("alert list")[1]["url"] == hook.url.replace("hook/s3cret", "...")
    snapshot = cli.books.snapshot()
    stored = json.dumps([snapshot.store.read(file, ["body"]).to_pylist() for file in snapshot.files("control")])
    assert stored.count("rc_") == 2 and "127.0.0.1" not in stored and secret not in stored
    assert (cli.folder / "fleetmeter-data/ledger/_fleet/receivers").stat().st_mode & 0o077 == 0
    cli("backup copy")
    assert not any(b"s3cret" in file.read_bytes() for file in cli.folder.glob("copy/**/*") if file.is_file())
    shutil.rmtree(cli.folder / "fleetmeter-data")
    cli("restore copy")
    assert cli.rows("alert list")[0]["failure"].startswith("Its URL is missing")


def test_only_an_admin_sees_a_url_and_a_repeated_request_adds_one(admin, hook):
    added = admin("POST /v1/receivers", url=hook.url, once="a")
    assert admin("POST /v1/receivers", url=hook.url, once="a") == added | {"changed": False}
    assert [row["url"] for row in admin("GET /v1/receivers")["data"]] == [hook.url]
    assert [row["url"] for row in admin.new(role="finance")("GET /v1/receivers")["data"]] == [None]
    assert admin("POST /v1/alerts/test") == [{"id": added["id"], "failure": None}]
    assert admin("POST /v1/receivers", 422, url="s3cret").startswith("url: it is not an address")
    admin(f"DELETE /v1/receivers/{added['id']}")
    admin("POST /v1/receivers", 409, url=hook.url, once="a")
    assert admin("POST /v1/receivers", url=hook.url)["secret"] != added["secret"]


def test_open_alerts_need_no_receiver_and_a_tenant_sees_only_its_own(admin):
    now = datetime.now(UTC)
    spends = [call(tenant=tenant, ended_at=now, input_tokens=9) for tenant in ("acme", "globex")]
    unpriced = call(provider="cloud", ended_at=now, input_tokens=1)
    admin.books.store(price(per_million_input=10**6), budget(10), budget(9, tenant="globex"), *spends, unpriced)

    def kinds(asker):
        return [alert["kind"] for alert in asker("GET /v1/alerts")["alerts"]]

    wait_until(lambda: len(kinds(admin)) == 3, "three alerts")
    assert kinds(admin)[0] == "budget_spent"
    acme = admin.new(tenant="acme")
    assert kinds(acme) == ["budget_low"]
    acme("GET /v1/alerts", 403, tenant="globex")
