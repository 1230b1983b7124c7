"""Runs Fleetmeter's real processes under a cap on memory and time, and measures both."""

import contextlib
import http.client
import json
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from tests.support.processes import free_port
from tests.support.sites import Site

KIB, MIB = 2**10, 2**20
MEMORY_BYTES_MAX = 4 * 2**30
TIME_MAX_S = 120

_LOOK_INTERVAL_S = 0.02


class Trial(NamedTuple):
    name: str
    # A pattern for what `run` returns.
    expected: str
    run: Callable[[Bench], str]


TRIALS: list[Trial] = []


def trial(name, expected, **arguments):
    def register(function):
        group = function.__module__.rpartition(".")[2]
        # Decorators run from the bottom up.
        place = len(TRIALS) - sum(each.run.func is function for each in TRIALS)
        TRIALS.insert(place, Trial(f"{group}: {name}", expected, partial(function, **arguments)))
        return function

    return register


class OverTheCap(Exception):
    pass


class Bench(Site):
    seconds = peak_bytes = 0
    time_max_s = TIME_MAX_S

    @contextlib.contextmanager
    def capped(self, daemon):
        """A watchdog on the resident size. An rlimit would count what DuckDB and Arrow reserve and never touch."""
        process, began, ended, excess = psutil.Process(daemon.pid), time.monotonic(), threading.Event(), []

        def watch():
            while not excess:
                with contextlib.suppress(psutil.NoSuchProcess):
                    resident = sum(each.memory_info().rss for each in (process, *process.children()))
                    self.peak_bytes = max(self.peak_bytes, resident)
                if self.peak_bytes > MEMORY_BYTES_MAX or time.monotonic() - began > self.time_max_s:
                    excess.append("memory" if self.peak_bytes > MEMORY_BYTES_MAX else "time")
                    daemon.send(signal.SIGKILL)
                if ended.wait(_LOOK_INTERVAL_S):
                    return

        watchdog = threading.Thread(target=watch)
        watchdog.start()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - began
            ended.set()
            watchdog.join()
            if excess:
                raise OverTheCap(f"killed at the cap on {excess[0]}")

    def command(self, *arguments):
        """All that it prints, on one line."""
        with self.start(*arguments) as daemon, self.capped(daemon):
            code = daemon.process.wait()
        assert code in (0, 1) and "Traceback" not in daemon.output, f"exit code {code}: {daemon.output[-200:]}"
        return " ".join(daemon.output[:2000].split())

    @contextlib.contextmanager
    def serving(self, role, *arguments):
        """`proxy` or `api`, as a Daemon with a `port`. It must log no traceback."""
        port = free_port()
        with self.start(role, "--port", port, *arguments) as daemon:
            daemon.port = port
            daemon.wait_for_port(port)
            ask(daemon, "/healthz")
            yield daemon
            assert "Traceback" not in daemon.output, daemon.output[-200:]


class Answer(NamedTuple):
    status: int
    body: bytes

    def __str__(self):
        if self.status < 400:
            return str(self.status)
        refusal = json.loads(self.body)
        return f"{self.status} {refusal.get('detail') or refusal['error']['message']}"


def ask(daemon, target, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=TIME_MAX_S)) as connection:
        # A server may refuse, and hang up, before all is sent.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request("GET" if body is None else "POST", target, body, headers or {})
        reply = connection.getresponse()
        return Answer(reply.status, reply.read())


def nested(levels):
    return b"[" * levels + b"]" * levels
