"""Real calls through the proxies, and the provider that serves them. Each side keeps its own record, for the judge."""

import contextlib
import http.client
import itertools
import json
import random
import threading
import time
from collections import Counter
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.faults.fleet import PROXIES

PER_OUTPUT_TOKEN = Decimal("0.2")
OUTPUT_TOKENS_MAX = 5
COSTLIEST_CALL = PER_OUTPUT_TOKEN * OUTPUT_TOKENS_MAX
LIMIT = Decimal(10)
UNBUDGETED = "unbudgeted"
SPENT, NO_COORDINATOR, DROPPED = "402 budget_exceeded", "503 edge_unavailable", "dropped"

_CLIENT_COUNT = 6
_PAUSE_S = 0.25
# Longer than a proxy lets a call wait.
_ANSWER_TIMEOUT_S = 330


class Served(NamedTuple):
    at_s: float
    output_tokens: int


class Provider(ThreadingHTTPServer):
    """A cloud provider on loopback. A call's prompt is its name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.served = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A killed proxy drops its connections."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200 if self.path == "/v1/models" else 404, {"object": "list", "data": [{"id": "sim"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = random.randint(1, request["max_tokens"])
        self.server.served.setdefault(request["messages"][0]["content"], []).append(Served(time.time(), tokens))
        time.sleep(tokens * 0.04)
        choice = {"index": 0, "message": {"role": "assistant", "content": "word " * tokens}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 7, "completion_tokens": tokens}
        self._reply(200, {"object": "chat.completion", "model": "sim", "choices": [choice], "usage": usage})

    def _reply(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *details):
        pass


class Unserved(NamedTuple):
    proxy: str
    tenant: str
    # A status and a code, or DROPPED, or "no answer".
    why: str
    began_at_s: float
    ended_at_s: float


class Clients:
    """All but one spend a tenant's budget together, and then the next one's. They keep trying those that are spent."""

    def __init__(self, url_of, tenants, keys=None):
        # By a call's name: its tenant, and the output tokens of a whole reply.
        self.tenant_of, self.answered = {}, {}
        self.unserved = []
        self.spent_count = 0
        self._url_of, self._tenants, self._keys = url_of, tenants, keys
        self._numbers, self._stopping = itertools.count(), threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(n,), daemon=True) for n in range(_CLIENT_COUNT)]

    def start(self):
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def refusals(self):
        return Counter(call.why for call in list(self.unserved))

    def call(self, proxy, tenant=UNBUDGETED):
        """Return why it was not served, or None."""
        name, began_at_s = f"call-{next(self._numbers)}", time.monotonic()
        self.tenant_of[name] = tenant
        try:
            status, body = self._chat(proxy, tenant, name)
        except ConnectionError, http.client.HTTPException:
            why = DROPPED
        except TimeoutError:
            why = "no answer"
        else:
            if status == 200:
                self.answered[name] = body["usage"]["completion_tokens"]
                return None
            why = f"{status} {body['error']['code']}"
        self.unserved.append(Unserved(proxy, tenant, why, began_at_s, time.monotonic()))
        return why

    def _run(self, seed):
        dice = random.Random(seed)
        while not self._stopping.wait(dice.uniform(0, 2 * _PAUSE_S)):
            index = max(min(self.spent_count, len(self._tenants) - 1) - dice.choice((0, 0, 0, 1, 2, 4)), 0)
            if self.call(dice.choice(PROXIES), self._tenants[index] if seed else UNBUDGETED) == SPENT:
                self.spent_count = max(self.spent_count, index + 1)

    def _chat(self, proxy, tenant, name):
        body = {"model": "sim", "max_tokens": OUTPUT_TOKENS_MAX, "messages": [{"role": "user", "content": name}]}
        headers = {"Authorization": f"Bearer {self._keys[tenant]}"} if self._keys else {"X-Fleetmeter-Tenant": tenant}
        address = self._url_of(proxy).removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=_ANSWER_TIMEOUT_S)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers | {"X-Fleetmeter-Job": name})
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read())
