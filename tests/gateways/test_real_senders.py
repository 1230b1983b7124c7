"""Real LiteLLM and the official OpenTelemetry SDK, in front of a real llama.cpp, judged by the server's counters."""

import contextlib
import re
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.gateways.senders import MARK, Intake, assert_no_prompt_in
from tests.support import services
from tests.support.processes import free_port, run
from tests.support.services import MODEL, litellm_proxy
from tests.support.sites import Site

PROMPT = f"Repeat this: {MARK}. "
TOTALS = """
    SELECT tenant, count(*) FILTER (outcome = 'ok'), count(*) FILTER (outcome != 'ok'),
        sum(input_tokens), sum(output_tokens)
    FROM calls GROUP BY tenant ORDER BY tenant
"""
# LiteLLM keeps its teams in Postgres, or asks a function for them.
TEAMS = """
from litellm.proxy._types import UserAPIKeyAuth

async def of_key(request, api_key):
    team = api_key.removeprefix("sk-")
    return UserAPIKeyAuth(api_key=api_key, team_id=f"id-{team}", team_alias=team)
"""


def counters(url):
    text = httpx.get(f"{url}/metrics").text
    return [
        int(re.search(rf"^llamacpp:{name}_total (\d+)", text, re.M)[1])
        for name in ("prompt_tokens", "tokens_predicted")
    ]


def rows(site, query):
    return [tuple(row.values()) for row in site.rows(query)]


def worked(site):
    """As llama.cpp counts: it leaves out what it had cached."""
    return list(*rows(site, "SELECT sum(input_tokens - coalesce(cached_tokens, 0)), sum(output_tokens) FROM calls"))


@contextlib.contextmanager
def recorder():
    """Gives its URL, and the bodies that were posted to it."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def run_traced_app(api_url, *urls):
    env = {
        "OTEL_SERVICE_NAME": "helpdesk",
        "OTEL_EXPORTER_OTLP_ENDPOINT": api_url,
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
    }
    run(sys.executable, Path(__file__).with_name("traced_app.py"), PROMPT, *(f"{url}/v1" for url in urls), env=env)


def test_litellm_and_the_sdk_give_the_servers_own_counts(tmp_path):
    site, api_port, proxy_port = Site(tmp_path / "site"), free_port(), free_port()
    api_url = f"http://127.0.0.1:{api_port}"
    (tmp_path / "teams.py").write_text(TEAMS)
    with contextlib.ExitStack() as stack:
        # Without its prompt cache, since no span says how much was cached.
        server = stack.enter_context(services.llama_cpp("--no-cache-prompt"))
        spans_url, spans = stack.enter_context(recorder())
        model = {"model": f"openai/{MODEL}", "api_base": f"{server}/v1", "api_key": "none"}
        down = model | {"api_base": f"http://127.0.0.1:{free_port()}/v1"}
        config = {
            "model_list": [{"model_name": name, "litellm_params": of} for name, of in ((MODEL, model), ("down", down))],
            "litellm_settings": {
                "callbacks": ["fleetmeter", "otel"],
                "cache": True,
                "cache_params": {"type": "local", "mode": "default_off"},
            },
            "callback_settings": {
                "fleetmeter": {
                    "callback_type": "generic_api",
                    "endpoint": f"{api_url}/v1/ingest/litellm",
                    "headers": {"Authorization": "os.environ/FLEETMETER_AUTHORIZATION"},
                    "max_retries": 8,
                    "retry_delay": 1,
                }
            },
            "router_settings": {"num_retries": 0},
            "general_settings": {"custom_auth": "teams.of_key"},
        }
        env = {
            "LITELLM_MASTER_KEY": "sk-a-master-key-for-this-test-only",
            "FLEETMETER_AUTHORIZATION": "Bearer unused",
            "DEFAULT_FLUSH_INTERVAL_SECONDS": 1,
            "USE_OTEL_LITELLM_REQUEST_SPAN": "true",
            "OTEL_EXPORTER": "otlp_http",
            "OTEL_ENDPOINT": f"{spans_url}/v1/traces",
            "OTEL_BSP_SCHEDULE_DELAY": 200,
        }
        gateway = stack.enter_context(litellm_proxy(tmp_path, config, env))
        up = stack.enter_context(
            site.start("up", "--upstream", server, "--api-port", api_port, "--proxy-port", proxy_port)
        )
        up.wait_for_output("Ready.")
        site.run("node", site.settings.node, "--per-gpu-hour", "3600", "--gpus", "1", "--from", "2026-01-01")
        gateway.wait_for_url(f"{gateway.url}/health/liveliness", timeout_s=150)

        def ask(team, prompt=PROMPT, **options):
            body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": 6, **options}
            headers = {"authorization": f"Bearer sk-{team}"}
            return httpx.post(f"{gateway.url}/v1/chat/completions", json=body, headers=headers, timeout=60).status_code

        def wait_for(count):
            """Of observations."""
            up.wait_until(
                lambda: sum(file.rows for file in site.ledger.snapshot().files("observation")) == count, count
            )

        assert [ask("search"), ask("search", stream=True), ask("ads", stream=True, user="ann")] == [200] * 3
        assert [ask("ads", cache={"use-cache": True}) for _ in range(2)] == [200] * 2
        assert [ask("ads", PROMPT * 1000), ask("search", model="down"), ask("ads", model="absent")] == [400, 500, 400]
        wait_for(8)
        by_callback = rows(site, TOTALS)
        assert [row[:3] for row in by_callback] == [("ads", 3, 2), ("search", 2, 1)]
        assert worked(site) == counters(server)
        assert rows(site, "SELECT tenant, cost, input_tokens FROM calls WHERE provider = 'cache'") == [("ads", 0, None)]
        assert rows(site, "SELECT tenant, streamed FROM calls WHERE user = 'ann'") == [("ads", True)]

        # Its spans say the same, alone and on top of its log.
        gateway.wait_until(lambda: b"".join(spans).count(b"litellm.call_id") >= 8, "its spans")
        alone = Intake(tmp_path / "spans")
        for body in spans * 2:
            alone.post("/v1/traces", body, "application/x-protobuf")
            httpx.post(f"{api_url}/v1/traces", content=body, headers={"content-type": "application/x-protobuf"})
        assert any(MARK.encode() in body for body in spans)
        assert alone.drained().rows(TOTALS) == by_callback
        wait_for(16)
        assert rows(site, TOTALS) == by_callback

        # Straight to the server, through LiteLLM, and through our own proxy.
        run_traced_app(api_url, server, gateway.url, f"http://127.0.0.1:{proxy_port}")
        wait_for(16 + 9 + 3)
        up.stop()
        assert [row[:3] for row in rows(site, TOTALS)] == [
            ("ads", 3, 2),
            ("default", 2, 1),
            ("helpdesk", 2, 1),
            ("search", 4, 2),
        ]
        assert worked(site) == counters(server)
        assert_no_prompt_in(site.data_dir, up.output)

    costs = dict(rows(site, "SELECT tenant, sum(cost) FROM gpu_cost WHERE tenant IS NOT NULL GROUP BY tenant"))
    busy_s = dict(rows(site, "SELECT tenant, sum(seconds) FROM calls WHERE outcome = 'ok' GROUP BY tenant"))
    assert costs.keys() == busy_s.keys()
    # The node costs 1 a second, and the calls ran one at a time.
    assert all(costs[team] >= busy_s[team] - Decimal("0.01") > 0 for team in costs), (costs, busy_s)
    assert "right" in site.run("verify").stdout
    assert rows(site, "SELECT * FROM rejects") == []
