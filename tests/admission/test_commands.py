import json

import openai
import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter_producers.simulated import SimulatedServer
from tests.support.books import Books, call
from tests.support.processes import fleetmeter_daemon, free_port, wait_until
from tests.support.proxies import CHAT, RunningProxy, in_background


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *, fails=False):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return (result.stderr if fails else result.stdout).strip()

    return run


def test_budgets_are_set_listed_and_lifted(run):
    run("budget set --tenant acme --limit 5")
    run("budget set --tenant acme --limit 7.5")
    run("budget set --tenant acme --job j --limit 1 --per day")
    rows = json.loads(run("budget list --format json"))
    assert [(row["job"], row["per"], float(row["limit"])) for row in rows] == [(None, "total", 7.5), ("j", "day", 1)]
    refusal = run("budget remove --tenant acme --job j", fails=True)
    assert "no total budget of job j of tenant acme. Give --per day." in refusal
    run("budget remove --tenant acme --job j --per day")
    assert len(json.loads(run("budget list --format json"))) == 1


@pytest.mark.parametrize("limit", ["-1", "5,00", "NaN", "1e99", "0.0000000000001", "none"])
def test_a_limit_that_is_no_amount_is_named(run, limit):
    assert "limit" in run(f"budget set --tenant acme --limit {limit}", fails=True)


def test_a_limit_with_a_currency_sign_gets_an_example(run):
    assert "--limit: '$5' is not an amount such as 4.40." in run("budget set --tenant acme --limit $5", fails=True)


@pytest.mark.parametrize("line", ["budget set --limit 5 --tenant", "tenant --data local"])
def test_a_tenant_that_is_spelt_unlike_its_calls_gets_a_warning(tmp_path, line):
    def warning(tenant):
        result = CliRunner().invoke(main, f"--data {tmp_path} {line} {tenant}", catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stderr

    Books(tmp_path).store(call(tenant="acme-labs"))
    assert "no call is of tenant Acme_Labs, but some are of acme-labs." in warning("Acme_Labs")
    assert warning("acme-labs") == warning("globex") == ""


def test_tenant_takes_data_as_the_rule_and_a_path_as_the_folder(run, tmp_path):
    assert run("--data books tenant acme --data local") == "Tenant acme may use local models only."
    assert run("tenant acme --data ./books") == "Tenant acme may use local models only."
    assert "./books" in run("tenant acme --data books", fails=True)
    assert run("tenant acme --data a,b --data ./books") == "Tenant acme may use local models, a, b only."
    assert run("--data books tenant acme --data any") == "Tenant acme may use any provider."
    assert [path.name for path in tmp_path.iterdir()] == ["books"]


def test_a_lone_proxy_follows_keys_made_on_its_folder_with_no_api_running(run):
    def works(key):
        try:
            return openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=key).chat.completions.create(**CHAT, max_tokens=1)
        except openai.AuthenticationError:
            return False

    secret = run("key create --tenant acme --name ci")
    with (
        in_background(SimulatedServer()) as server,
        in_background(RunningProxy("fleetmeter-data", server.url)) as proxy,
    ):
        assert works(secret) and not works("wrong")
        run(f"key revoke {secret}")
        wait_until(lambda: not works(secret), "the key is revoked")
    [row] = json.loads(listed := run("key list --format json"))
    assert (row["tenant"], row["name"], bool(row["revoked_at"])) == ("acme", "ci", True)
    assert secret not in listed
    assert "no such key" in run("key revoke fm_nothing", fails=True)


def test_under_up_a_budget_stops_the_openai_client_at_a_real_model(run, tmp_path, llama_server):
    key = run("key create --tenant acme")
    run("provider model local smol --per-million-output 100000")
    run("budget set --tenant acme --limit 0.25")
    ports = ("--proxy-port", proxy_port := free_port(), "--api-port", api_port := free_port())
    with fleetmeter_daemon("up", "--upstream", llama_server, *ports, cwd=tmp_path) as up:
        up.wait_for_port(proxy_port)
        up.wait_for_url(f"http://127.0.0.1:{api_port}/healthz")
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{proxy_port}/v1", api_key=key)

        def chat():
            return client.chat.completions.create(**CHAT | {"model": "smol"}, max_tokens=1)

        assert [chat().usage.completion_tokens for _ in range(3)] == [1] * 3
        with pytest.raises(openai.APIStatusError, match=r"0\.30 of 0\.25 USD") as refusal:
            chat()
        assert refusal.value.status_code == 402
        run("budget set --tenant acme --limit 1")
        assert chat().usage.completion_tokens == 1
