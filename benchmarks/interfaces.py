"""Times every command and route on ledgers of several sizes, with peak memory.

python -m benchmarks.interfaces [--calls 50000 5000000 50000000] [--skip PATTERN]

They run in order, and each finds the books as those before it left them. ELSEWHERE has the few that are not timed here.
"""

import argparse
import json
import re
import shlex
import sys
import time
from collections import defaultdict
from pathlib import Path

import httpx

from benchmarks import traffic
from benchmarks.stopwatch import timed
from tests.imports import exports
from tests.support.books import call, ndjson
from tests.support.processes import fleetmeter_daemon, free_port
from tests.support.receivers import LoopbackReceiver

ELSEWHERE = {
    "benchmarks.finance": (
        *("nodes import", "nodes list", "adjust", "forecast", "explain", "reconcile", "reassign", "fx"),
        *("statement", "export", "close", "forget"),
    ),
    "benchmarks.gateways": ("POST /v1/traces", "POST /v1/ingest/litellm"),
    "those of the proxy, the worker and the probe": ("up", "proxy", "worker", "api", "agent", "probe"),
    "none, as the ledger's size does not bear on them": ("demo", "reload"),
}

# `{id}` is that of the last thing that was made.
FIRST_COMMANDS = [
    "node gpu-00 --per-gpu-hour 4.40 --from 2026-12-01",
    "provider model local qwen3-coder --per-second 0.0005",
    "prices import prices.csv",
    "prices adopt openai gpt-5",
    "budget set --tenant tenant-00 --limit 100000",
    "budget set --tenant tenant-07 --user user-7 --limit 100",
    "tenant tenant-01 --data local",
    "billing set --issuer Platform",
    "import log.csv --set tenant=acme --set node=log --set provider=azure --set model=conv",
]
_LOG = "set=tenant=globex&set=node=log&set=provider=azure&set=model=conv"
_PROFILE = '{"model": "m", "prompt_tokens_max": 9, "levels": [{"concurrency": 1, "prompt_tps": 9, "decode_tps": 9}]}'

QUESTIONS = [
    *("/healthz", "/metrics", "/v1/viewer", "/v1/pipeline", "/v1/nodes", "/v1/roles", "/v1/caps", "/v1/throttles"),
    *("/v1/budgets", "/v1/alerts", "/v1/receivers", "/v1/audit", "/v1/keys", "/v1/billing", "/v1/prices", "/v1/fx"),
    *("/v1/tenants", "/v1/tenants/tenant-01", "/v1/terms/tenant-01", "/v1/adjustments", "/v1/reassignments"),
    *("/v1/node-costs", "/v1/node-costs/gpu-00", "/v1/gpus"),
    "/v1/usage?by=tenant,node&{month}",
    "/v1/usage?by=model&bucket=hour&tenant=tenant-01&{month}",
    "/v1/speed?tenant=tenant-01&{month}",
    "/v1/occupancy?{month}",
    "/v1/calls",
    "/v1/calls?sort=slowest&{month}",
    "/v1/calls?search=nowhere",
    "/v1/calls?id=nowhere",
    *("/v1/gpu-cost", "/v1/gpu-work", "/v1/statement?month=2026-12", "/v1/export?month=2026-12"),
    *("/v1/forecast?on=2026-12-30", "/v1/explain?month=2026-12", "/v1/diagnosis", "/v1/retries"),
    "/v1/size?model=llama-70b&growth=2&per_gpu_hour=4.40",
]
# A request's body follows it: JSON, or the name of a file.
# Where finance's benchmark has the command rewrite a month, the route here touches few calls or none.
CHANGES = [
    "POST /v1/events events.ndjson",
    'PUT /v1/budgets {"tenant": "tenant-02", "limit": "100000"}',
    "DELETE /v1/budgets?tenant=tenant-02",
    'PATCH /v1/tenants/tenant-02 {"rpm": 600}',
    'PUT /v1/markups/tenant-02 {"percent": "5"}',
    'PUT /v1/cost-centers/tenant-02 {"cost_center": "research"}',
    'PATCH /v1/billing {"issuer": "Platform team"}',
    'POST /v1/prices {"provider": "azure", "model": "conv", "rates": {"per_million_output": "0.40"}}',
    "POST /v1/prices/import?filename=prices.csv prices.csv",
    'POST /v1/prices/adopt {"provider": "openai", "models": ["gpt-5-mini"]}',
    'PUT /v1/fx/CHF {"rate": "1.2"}',
    "DELETE /v1/fx/CHF",
    'PUT /v1/node-costs/gpu-01 {"per_gpu_hour": "3"}',
    'PUT /v1/server-gpus/gpu-01 {"model": "llama-70b", "gpus": 1}',
    "POST /v1/node-costs/import?filename=nodes.csv nodes.csv",
    f'POST /v1/profiles {{"profile": {_PROFILE}}}',
    'POST /v1/adjustments {"month": "2026-12", "shared": true, "amount": "9", "reason": "on-call", "entry": "fee"}',
    "DELETE /v1/adjustments/fee",
    'POST /v1/reassignments {"tenant": "acme", "to": "initech", "reason": "rename"}',
    "DELETE /v1/reassignments/{id}",
    f"POST /v1/imports?filename=other.csv&{_LOG} other.csv",
    "DELETE /v1/imports/{id}",
    "POST /v1/imports/undo?filename=log.csv log.csv",
    "POST /v1/reconcile?filename=cost.csv cost.csv",
    "POST /v1/reconcile/book?filename=cost.csv&reason=invoice cost.csv",
    'POST /v1/receivers {"url": "{webhook}"}',
    "POST /v1/alerts/test {}",
    "DELETE /v1/receivers/{id}",
    'POST /v1/erasures {"user": "nobody"}',
    'POST /v1/closings {"month": "2026-11", "force": true}',
    # From here on, a request needs the first key.
    'POST /v1/keys {"role": "admin"}',
    "POST /v1/keys/{id}/rotate {}",
    "DELETE /v1/keys/{id}",
]
COMMANDS = [
    "--help",
    "usage",
    "usage --by job --since 2026-12-24 --format csv",
    "usage --by user --top 10",
    'sql "SELECT tenant, sum(cost) FROM calls GROUP BY ALL"',
    *("prices list", "budget list", "billing show", "audit", "gpus", "diagnose", "retries"),
    "size --model llama-70b --growth 2 --per-gpu-hour 4.40",
    "budget remove --tenant tenant-00",
    *("alert add --url {webhook}", "alert list", "alert test", "alert remove {id}"),
    *("key create --tenant tenant-00", "key list", "key rotate {id}", "key revoke {id}"),
    *("verify", "verify # again", "backup copy", "restore copy --data restored", "rebuild"),
]
MONTH = "since=2026-12-01T00:17:00Z&until=2026-12-30T23:11:00Z"

_ID = re.compile(r'(?:"(?:import_)?id":"|Receiver |(?=fm_))(fm_[0-9a-f]{10}|[\w-]+)')


class Session:
    def __init__(self, folder, webhook, skipped):
        self._folder, self._skipped = folder, skipped
        self._values = {"month": MONTH, "webhook": webhook}

    def commands(self, lines):
        for line in self._wanted(lines):
            done = timed(self._folder, *shlex.split(self._filled(line), comments=True))
            if line.startswith(("alert test", "key create", "key rotate")):
                self._note_id(done.output)
            yield line, done

    def routes(self):
        port = free_port()
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600)
        with fleetmeter_daemon("api", "--port", port, cwd=self._folder) as api, client:
            api.wait_for_port(port)
            for route in self._wanted(QUESTIONS):
                yield f"GET {route}", f"{self._ask(client, 'GET', route)}, then {self._ask(client, 'GET', route)} ms"
            for line in self._wanted(CHANGES):
                method, route, *body = line.split(" ", 2)
                yield f"{method} {route.partition('?')[0]}", f"{self._ask(client, method, route, *body)} ms"
            peak_kb = Path(f"/proc/{api.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            yield "api, over all routes", f"{int(peak_kb) // 1024:,} MB"

    def _ask(self, client, method, route, body=None):
        if body and body.startswith("{"):
            content = {"json": json.loads(self._filled(body))}
        else:
            content = {"content": body and (self._folder / body).read_bytes()}
        began = time.monotonic()
        reply = client.request(method, self._filled(route), **content)
        took = f"{(time.monotonic() - began) * 1000:,.0f}"
        if not reply.is_success:
            print(f"{method} {route}: {reply.text}", file=sys.stderr)
            return f"**{reply.status_code}** in {took}"
        if method == "POST" and route != "/v1/alerts/test":
            self._note_id(reply.text)
        if route == "/v1/keys" and body:
            client.headers["Authorization"] = f"Bearer {reply.json()['secret']}"
        return took

    def _note_id(self, text):
        if found := _ID.search(text):
            self._values["id"] = found[1]

    def _wanted(self, lines):
        return [line for line in lines if not (self._skipped and re.search(self._skipped, line))]

    def _filled(self, text):
        return re.sub(r"\{(\w+)\}", lambda name: self._values[name[1]], text)


def write_files(folder):
    for name, day in (("log.csv", 15), ("other.csv", 16)):
        rows = (f"2026-12-{day}T10:{second // 60:02}:{second % 60:02}Z,{second},9\n" for second in range(1000))
        (folder / name).write_text("ended_at,input_tokens,output_tokens\n" + "".join(rows))
    prices = (f"cloud,model-{number},1,5\n" for number in range(100))
    (folder / "prices.csv").write_text("provider,model,per_million_input,per_million_output\n" + "".join(prices))
    (folder / "nodes.csv").write_text(
        "node,per_gpu_hour,from\n" + "".join(f"new-{n},3,2027-01-01\n" for n in range(20))
    )
    costs = (f'{exports.december(day)},2.125,usd,"{traffic.MODELS[-1]}, input",project,' for day in range(1, 31))
    (folder / "cost.csv").write_text(exports.csv(exports.OPENAI_COST, *costs))
    (folder / "events.ndjson").write_bytes(ndjson(*(call() for _ in range(1000))))


def measure(calls, skipped):
    with traffic.scratch_copy(calls) as folder, LoopbackReceiver() as receiver:
        write_files(folder)
        session = Session(folder, receiver.url, skipped)
        yield from session.commands(FIRST_COMMANDS)
        yield from session.routes()
        yield from session.commands(COMMANDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[50_000, 5_000_000, 50_000_000])
    parser.add_argument("--skip", metavar="PATTERN", help="Leave out the commands and routes that match")
    options = parser.parse_args()
    table = defaultdict(list)
    for calls in options.calls:
        for name, figure in measure(calls, options.skip):
            print(f"{calls:>11,} {name}: {figure}", file=sys.stderr, flush=True)
            table[name].append(figure)
    print("| |", *(f"{calls:,} calls |" for calls in options.calls))
    print("| --- |" + " ---: |" * len(options.calls))
    for name, figures in table.items():
        print(f"| `{name}` |", *(f"{figure} |" for figure in figures))


if __name__ == "__main__":
    main()
