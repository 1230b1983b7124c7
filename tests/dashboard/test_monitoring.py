"""The Grafana dashboard's queries and the alert rules, in a real Prometheus that scrapes Fleetmeter on Kafka."""

import json
import math
import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from string import Template

import httpx
import yaml

from fleetmeter_producers.simulated import ServerProfile, SimulatedServer
from tests.support.books import Books, call, mint_key, timing
from tests.support.processes import DEADLINE_S, Daemon, fleetmeter_daemon, free_port
from tests.support.proxies import in_background
from tests.support.services import conda_program

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS = DEPLOY / "prometheus" / "alerts.yml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
PANELS = json.loads((DEPLOY / "grafana" / "dashboards" / "fleetmeter.json").read_text(encoding="utf-8"))["panels"]
GRAFANA_VARIABLES = {"node": ".*", "model": ".*", "__rate_interval": "1m", "__range": "1h"}

SETTINGS = """
node = "gpu-1"
kafka = {{servers = "{kafka}", topic = "{topic}", partitions = 1}}
upstream = [{{name = "llama", url = "{local}"}}, {{name = "cloud", url = "{cloud}", locality = "remote"}}]
"""


def last_hour(node, decode_tps):
    """Twenty calls, of which the last five are retries that do their whole prompt again."""
    for minutes in range(1, 21):
        ended_at = datetime.now(UTC) - timedelta(minutes=minutes)
        tokens = {"input_tokens": 500, "cached_tokens": 0, "output_tokens": 10 * decode_tps}
        attempt = {"fingerprint": f"{node}-{max(minutes, 6)}", "attempt": max(6 - minutes, 0)}
        event = call(node=node, sent_at=ended_at - timedelta(seconds=10), ended_at=ended_at, **tokens, **attempt)
        yield from (
            event,
            timing(event, queued_ms=3, prompt_ms=50, decode_ms=9950, decode_tps=decode_tps, concurrency=1),
        )


def prometheus_with_the_shipped_settings(folder, *, api_port, proxy_port, key, port):
    (folder / "key").write_text(key)
    shutil.copy(ALERTS, folder)
    settings = (DEPLOY / "prometheus" / "prometheus.yml").read_text()
    for shipped, here in {
        "api:8401": f"127.0.0.1:{api_port}",
        "proxy:8400": f"127.0.0.1:{proxy_port}",
        "/run/secrets/metrics_key": "key",
        "15s": "2s",
    }.items():
        settings = settings.replace(shipped, here)
    (folder / "prometheus.yml").write_text(settings)
    return Daemon(conda_program("prometheus"), f"--web.listen-address=127.0.0.1:{port}", cwd=folder)


def test_every_query_finds_data_and_planted_faults_raise_their_alerts(tmp_path, kafka_broker):
    (monitor, monitor_secret), (tenant, tenant_secret) = mint_key("read-only"), mint_key("tenant", tenant="globex")
    budget = {"type": "budget", "tenant": "acme", "per": "month", "limit": "0"}
    books = Books(tmp_path / "fleetmeter-data")
    books.store(monitor, tenant, budget, *last_hour("fast", 40), *last_hour("slow", 8))
    api_port, proxy_port, port = free_port(), free_port(), free_port()
    panel_queries = [Template(t["expr"]).substitute(GRAFANA_VARIABLES) for panel in PANELS for t in panel["targets"]]
    # A rule that is quiet gives nothing, as a misspelt one does, so each of its selectors is asked by itself.
    rule_selectors = [
        s for rule in RULES.values() for s in re.findall(r"\b(?:up|fleetmeter_\w+)(?:\{.*?\})?", rule["expr"])
    ]

    def ask(route, **parameters):
        reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/{route}", params=parameters, timeout=DEADLINE_S).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def use_the_fleet():
        for model, status in (("sim", 200), ("cloud", 401)):
            messages = [{"role": "user", "content": f"{datetime.now(UTC)}{' word' * 400}"}]
            chat = {"model": model, "messages": messages, "max_tokens": 40, "stream": True}
            headers = {"Authorization": f"Bearer {tenant_secret}"}
            url = f"http://127.0.0.1:{proxy_port}/v1/chat/completions"
            assert httpx.post(url, json=chat, headers=headers, timeout=DEADLINE_S).status_code == status

    unanswered = {*panel_queries, *rule_selectors}

    def all_are_answered():
        use_the_fleet()
        for query in list(unanswered):
            if any(math.isfinite(float(series["value"][1])) for series in ask("query", query=query)["result"]):
                unanswered.remove(query)
        print("Unanswered:", unanswered)
        return not unanswered

    def alerts():
        return {(alert["labels"]["alertname"], alert["annotations"]["summary"]) for alert in ask("alerts")["alerts"]}

    with (
        in_background(SimulatedServer()) as local,
        in_background(SimulatedServer(ServerProfile(models=("cloud",), cloud_calls_max=4, api_key="unknown"))) as cloud,
    ):
        kafka = {"kafka": kafka_broker.address, "topic": kafka_broker.new_topic_name()}
        (tmp_path / "fleetmeter.toml").write_text(SETTINGS.format(local=local.url, cloud=cloud.url, **kafka))
        ports = {"api_port": api_port, "proxy_port": proxy_port, "port": port}
        with (
            fleetmeter_daemon("up", "--api-port", api_port, "--proxy-port", proxy_port, cwd=tmp_path) as up,
            prometheus_with_the_shipped_settings(tmp_path, key=monitor_secret, **ports) as prometheus,
        ):
            up.wait_for_output("Ready")
            prometheus.wait_for_url(f"http://127.0.0.1:{port}/-/ready")
            up.wait_until(all_are_answered)

            books.store(b"not an event")
            planted = {
                "FleetmeterRejects",
                "FleetmeterNodeTooSmall",
                "FleetmeterBudgetNearlySpent",
                "FleetmeterCallsFailing",
            }
            up.wait_until(lambda: {name for name, _ in alerts()} == planted, "the planted alerts, and no others")
            assert ("FleetmeterBudgetNearlySpent", "acme has spent 100% of its month budget.") in alerts()
            assert {rule["health"] for group in ask("rules")["groups"] for rule in group["rules"]} == {"ok"}
