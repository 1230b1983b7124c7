"""A small ledger whose figures can be worked out by hand, and an API over any."""

import contextlib
import threading

from fleetmeter_api.app import create_app
from fleetmeter_api.server import listen, serve
from tests.support.books import call, price, timing
from tests.support.processes import DEADLINE_S

MARKUP = "<img src=x onerror=alert(1)>"
LONG = "x" * 500
TABS = ("Overview", "Fleet", "Cost", "Limits", "Calls", "Capacity", "Pipeline", "Admin")
DAY = {"since": "2026-12-01", "until": "2026-12-02"}


def served(minute, seconds, **fields):
    """A call that began at 10:MINUTE and its timing: 2 s queued, 1 s of prompt, and the rest decode."""
    times = {"sent_at": f"2026-12-01T10:{minute:02}:00Z", "ended_at": f"2026-12-01T10:{minute:02}:{seconds:02}Z"}
    event = call(input_tokens=1000, cached_tokens=0, output_tokens=40 * (seconds - 1), **times, **fields)
    speeds = {"prompt_ms": 1000, "decode_ms": (seconds - 1) * 1000, "prompt_tps": 1000, "decode_tps": 40}
    return [event, timing(event, queued_ms=2000, first_token_ms=1000, concurrency=1, **speeds)]


def events():
    """At 0.01 a second, acme spends 3.00, the tenant named with markup 0.60, and the one with a long name 0.20."""
    hostile = {"tenant": MARKUP, "job": MARKUP, "node": MARKUP, "model": MARKUP, "hardware": MARKUP}
    throttle = {"type": "throttle", "id": "t", "node": "gpu-1", "provider": MARKUP, "credential": MARKUP, "status": 429}
    day = {"valid_from": "2026-12-01T00:00:00Z", "valid_until": "2026-12-02T00:00:00Z"}
    return [
        price(per_second="0.01"),
        price(per_second="0.01", model=MARKUP),
        {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": "3.60", **day},
        {"type": "node_cost", "node": MARKUP, "per_gpu_hour": "0.10", "valid_from": day["valid_from"]},
        {"type": "budget", "tenant": "acme", "limit": "3.50"},
        {"type": "budget", "tenant": MARKUP, "job": MARKUP, "limit": "0.50"},
        *(event for minute in range(30) for event in served(minute, 10, id=f"acme-{minute:02}", job="review")),
        *(event for minute in range(12) for event in served(minute, 5, **hostile, id=f"{MARKUP}{minute}")),
        *served(40, 20, tenant=LONG, job=LONG),
        call(id="unpriced", provider="cloud", model="large", outcome="error", status=500),
        {**throttle, "ended_at": "2026-12-01T10:30:00Z"},
        call(tenant=MARKUP, ended_at="1999-01-01T00:00:00Z"),
        # The day before: one long call, and a retry whose first attempt has the id of another node's newer call.
        call(tenant="slow", sent_at="2026-11-30T08:20:00Z", ended_at="2026-11-30T08:30:00Z"),
        call(id="twin", node="gpu-2", job="first-try", outcome="error", ended_at="2026-11-30T12:00:10Z"),
        call(id="twin", node="gpu-3", job="unrelated", ended_at="2026-11-30T12:00:20Z"),
        call(id="twin", node="gpu-4", job="unrelated", ended_at="2026-11-30T12:00:00Z"),
        call(id="again", node="gpu-2", retry_of="twin", ended_at="2026-11-30T12:00:30Z"),
        *(call(id=f"later-mistake-{number}", tenant=None) for number in range(25)),
    ]


@contextlib.contextmanager
def api_over(books):
    ready, stop = threading.Event(), threading.Event()
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=serve, args=(create_app(books.settings), listener, stop, ready.set))
        thread.start()
        try:
            assert ready.wait(DEADLINE_S)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop.set()
            thread.join()


def large_fleet(day):
    """Each of 5,000 tenants makes a call or two. Of 500 like nodes, the last two are slow and get the fewest calls."""
    yield price(per_second="0.01")
    for node in range(500):
        name, is_bad = f"node-{node}", node >= 498
        yield {"type": "node_cost", "node": name, "per_gpu_hour": "2", "valid_from": f"{day}T00:00:00Z"}
        for turn in range(10 if is_bad else 11):
            start = f"{day}T0{turn // 3}:{turn:02}"
            times = {"sent_at": f"{start}:00Z", "ended_at": f"{start}:{10 + node % 40}Z"}
            tenant = f"team-{(node * 10 + turn) % 5000}"
            event = call(node=name, tenant=tenant, hardware="H200", input_tokens=1000, output_tokens=400, **times)
            yield from (event, timing(event, concurrency=1, queued_ms=2, decode_tps=(12 if is_bad else 40) + node % 5))
