"""Seeded fleets whose nodes each have a planted verdict.

The calls come from a queue that shares no code with the product's: a proxy's slots, a server's slots, and speeds that
fall as calls share the card. Nodes differ by hardware, calls by luck, sessions by drift, and some senders say less.
"""

import math
import random
from collections import deque
from dataclasses import dataclass, replace
from datetime import timedelta

from tests.capacity.reports import diagnosed
from tests.support.books import call, timing, utc

# The rules were tuned on the seeds below 1000.
HELD_OUT_SEEDS = range(1000, 1200)
START = utc("2026-12-01T00:00:00")
SESSIONS = 8
SESSION_S = 3 * 3600
CAUSES = ("healthy",) * 4 + ("too_small", "knee", "waits", "busy", "prefill_bound", "regressed", "not_enough_data")


@dataclass(frozen=True)
class Node:
    name: str
    model: str
    decode_tps: float
    prompt_tps: float
    # What each further call adds to a step's time.
    slowdown: float
    noise: float
    prompt_tokens: float
    output_tokens: float
    slots: int
    calls_per_session: int
    verdict: str = "healthy"
    # Arrivals, as a share of what the node can serve. With `agents`, one of those counts works in each session instead.
    load: float = 0.3
    agents: tuple[int, ...] = ()
    server_slots: int = 1000
    knee: float = math.inf
    slower_from_session: int = SESSIONS
    slower_by: float = 1
    sessions: int = SESSIONS
    reports_timings: bool = True

    def share(self, running):
        """Each call's speed, against one that runs alone."""
        batch = min(running, self.knee)
        return batch / running / (1 + self.slowdown * (batch - 1))


def judged(books, seeds):
    """Each node of those fleets, with its diagnosis. A fleet has a model of its own, so one ledger holds them all."""
    nodes = [node for seed in seeds for node in fleet(seed)]
    assert not books.store(*(event for node in nodes for event in events(node))).rejects
    rows = {(row["model"], row["node"]): row for row in diagnosed(books)}
    return [(node, rows[node.model, node.name]) for node in nodes]


def fleet(seed):
    luck = random.Random(seed)
    decode_tps = luck.uniform(20, 120)
    usual = Node(
        name="",
        model=f"model-{seed}",
        decode_tps=decode_tps,
        prompt_tps=decode_tps * luck.uniform(20, 60),
        slowdown=luck.uniform(0.03, 0.25),
        noise=luck.uniform(0.05, 0.3),
        prompt_tokens=luck.uniform(200, 1200),
        output_tokens=luck.uniform(100, 400),
        slots=luck.choice([4, 4, 6, 8]),
        calls_per_session=luck.randint(10, 35),
    )
    causes = ["healthy", *luck.choices(CAUSES, k=luck.randint(2, 5))]
    return [_planted(replace(usual, name=f"node-{index}"), cause, luck) for index, cause in enumerate(causes)]


def _planted(usual, cause, luck):
    hardware = luck.uniform(0.22, 0.36) if cause == "too_small" else luck.uniform(0.9, 1.2)
    node = replace(
        usual,
        decode_tps=usual.decode_tps * hardware,
        prompt_tps=usual.prompt_tps * hardware,
        load=luck.uniform(0.1, 0.5),
        reports_timings=luck.random() < 0.7,
        verdict="oversubscribed" if cause in ("knee", "waits") else cause,
    )
    fits = luck.choice([2, 3, 4])
    changes = {
        "too_small": {"load": luck.uniform(0.3, 1.1)},
        "knee": {"knee": fits, "slots": 3 * fits, "agents": tuple(range(1, 3 * fits + 1))},
        "waits": {
            "server_slots": fits,
            "slots": 12,
            "agents": tuple(range(fits, 2 * fits + 2)),
            "reports_timings": True,
        },
        "busy": {"agents": tuple(range(usual.slots + 2, 3 * usual.slots))},
        "prefill_bound": {"prompt_tokens": luck.uniform(2, 6) * node.output_tokens * node.prompt_tps / node.decode_tps},
        "regressed": {"slower_from_session": luck.randint(2, 6), "slower_by": luck.uniform(0.6, 0.72)},
        "not_enough_data": {"sessions": 1, "calls_per_session": luck.randint(1, 8)},
    }
    return replace(node, **changes.get(cause, {}))


@dataclass
class _Call:
    arrived_s: float
    prompt_tokens: int
    output_tokens: int
    # Seconds of work alone that are left: of the prompt, then of the reply.
    left_s: list[float]
    sent_s: float = 0
    began_s: float = 0
    first_token_s: float = 0
    neighbour_s: float = 0


def events(node):
    luck = random.Random(f"{node.model} {node.name}")
    for session in range(node.sessions):
        speed = luck.lognormvariate(0, 0.03) * (node.slower_by if session >= node.slower_from_session else 1)
        for ended_s, each in _session(node, session * SESSION_S, speed, luck):
            yield from _recorded(node, each, ended_s, luck)


def _new_call(node, arrived_s, speed, luck):
    prompt, output = (
        int(mean * luck.lognormvariate(-0.125, 0.5)) + 5 for mean in (node.prompt_tokens, node.output_tokens)
    )
    speed *= luck.lognormvariate(0, node.noise) * (0.2 if luck.random() < 0.01 else 1)
    return _Call(arrived_s, prompt, output, [prompt / node.prompt_tps / speed, output / node.decode_tps / speed])


def _session(node, now_s, speed, luck):
    alone_s = node.prompt_tokens / node.prompt_tps + node.output_tokens / node.decode_tps
    per_second = node.load * node.slots * node.share(node.slots) / alone_s
    due = [now_s + luck.uniform(0, alone_s) for _ in range(luck.choice(node.agents) if node.agents else 1)]
    to_send, in_proxy, in_server, running = node.calls_per_session, deque(), deque(), []
    while to_send or running:
        share = node.share(len(running)) if running else 1
        ending = min(running, key=lambda each: each.left_s[0], default=None)
        to_end_s = ending.left_s[0] / share if ending else math.inf
        step_s = min(to_end_s, min(due) - now_s if due and to_send else math.inf)
        now_s += step_s
        for each in running:
            each.left_s[0] -= step_s * share
        for each in (*running, *in_server):
            each.neighbour_s += step_s * (len(running) + len(in_server))
        if step_s < to_end_s:
            due.remove(min(due))
            to_send -= 1
            in_proxy.append(_new_call(node, now_s, speed, luck))
            due += [] if node.agents else [now_s + luck.expovariate(per_second)]
        elif len(ending.left_s) == 2:
            ending.first_token_s, ending.left_s = now_s, ending.left_s[1:]
        else:
            running.remove(ending)
            due += [now_s + luck.expovariate(10 / alone_s)] if node.agents else []
            yield now_s, ending
        while in_proxy and len(running) + len(in_server) < node.slots:
            in_server.append(in_proxy.popleft())
            in_server[-1].sent_s = now_s
        while in_server and len(running) < node.server_slots:
            running.append(in_server.popleft())
            running[-1].began_s = now_s


def _recorded(node, each, ended_s, luck):
    lag_ms = luck.expovariate(1 / 30)
    first_token_ms = (each.first_token_s - each.sent_s) * 1000 + lag_ms
    prompt_ms = (each.first_token_s - each.began_s) * 1000 if node.reports_timings else first_token_ms
    decode_ms = (ended_s - each.first_token_s) * 1000
    streamed = luck.random() < 0.85
    event = call(
        node=node.name,
        model=node.model,
        streamed=streamed,
        sent_at=START + timedelta(seconds=each.sent_s),
        ended_at=START + timedelta(seconds=ended_s, milliseconds=lag_ms),
        input_tokens=each.prompt_tokens,
        output_tokens=each.output_tokens,
    )
    figures = {
        "queued_ms": (each.sent_s - each.arrived_s) * 1000 + luck.expovariate(1 / 3),
        "concurrency": each.neighbour_s / (ended_s - each.sent_s),
    }
    if streamed:
        figures["first_token_ms"] = first_token_ms
    if streamed or node.reports_timings:
        figures["source"] = "server" if node.reports_timings else "stream"
        figures |= {"prompt_ms": prompt_ms, "prompt_tps": each.prompt_tokens * 1000 / prompt_ms}
        figures |= {"decode_ms": decode_ms, "decode_tps": each.output_tokens * 1000 / decode_ms}
    return event, timing(event, **figures)
