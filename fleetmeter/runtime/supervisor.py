"""Proxy, worker and API as child processes, each restarted whenever it dies."""

import contextlib
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, cast

import click

from fleetmeter.runtime.signals import handled
from fleetmeter_core.coordination import url_at
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings

BACKOFF_FIRST_S = 0.25
BACKOFF_MAX_S = 30
# A child that ran this long was not failing at its start, and gets the first pause again.
SETTLED_S = 10
# Beyond the proxy's grace for calls in flight. It is enough for a shipper's drain and a worker's last commit.
STOP_TIMEOUT_S = 60
# Before it is ready, the proxy prints a line that starts with this for each upstream.
SERVER_LINE = "Server     "


class Services(NamedTuple):
    # None where there is no upstream, and so no proxy.
    proxy: str | None
    api: str
    server_lines: list[str]
    reload: Callable[[], None]


@contextlib.contextmanager
def supervised(
    settings: Settings,
    *,
    config: str | None,
    proxy_options: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[Services]:
    """Enter once all are ready, or raise the error of the first that cannot start. Leaving stores every call first.

    The children read `config`, and take the data folder, the broker and the addresses from `settings`.
    """
    if 0 in (settings.proxy.port, settings.api.port):
        raise FleetmeterError("Give the proxy and the API fixed ports, so that a restart keeps their addresses.")
    common = [f"--data={settings.data_dir}"]
    common += [f"--config={config}"] if config else []
    common += [f"--kafka={settings.kafka.servers}"] if settings.kafka.servers else []
    # In the order of stopping: the worker goes last, to store what the others wrote.
    commands = [["api", f"--host={settings.api.host}", f"--port={settings.api.port}"], ["worker"]]
    if has_proxy := bool(settings.upstream):
        commands.insert(0, ["proxy", f"--host={settings.proxy.host}", f"--port={settings.proxy.port}", *proxy_options])

    starts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    children = [_Child([*command, *common], environment, starts) for command in commands]

    def signal_all(number: signal.Signals, *names: str) -> None:
        for child in children:
            if child.name in names:
                child.send(number)

    try:
        for _ in children:
            if failure := starts.get():
                raise FleetmeterError(failure)
        for child in children:
            child.release_output()
        proxy, api = (url_at(each.host, each.port, each.scheme) for each in (settings.proxy, settings.api))
        yield Services(
            proxy if has_proxy else None,
            api,
            children[0].server_lines,
            lambda: signal_all(signal.SIGHUP, "proxy", "api"),
        )
    finally:
        with contextlib.ExitStack() as stack:
            # A further Ctrl-C cuts the proxy's drain short. Only the main thread can listen for it.
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(handled(signal.SIGINT, lambda: signal_all(signal.SIGINT, "proxy")))
            for child in children:
                child.stop(STOP_TIMEOUT_S + (settings.proxy.shutdown_grace_s if child.name == "proxy" else 0))


class _Child:
    """A command that is ready once it prints to standard output. It puts None in `starts` then, or else its error."""

    def __init__(
        self, arguments: list[str], environment: Mapping[str, str] | None, starts: queue.SimpleQueue[str | None]
    ) -> None:
        self.name = arguments[0]
        self.server_lines: list[str] = []
        # -P keeps a folder named fleetmeter in the working directory from being imported.
        self._command = [sys.executable, "-P", "-u", "-m", "fleetmeter.runtime.supervised", *arguments]
        self._environment = environment
        self._starts = starts
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        # Until all have started, so that a cause which several share is shown once.
        self._held_lines: list[str] | None = []
        self._process = self._spawn()
        self._keeper = threading.Thread(target=self._keep_running, name=self.name, daemon=True)
        self._keeper.start()

    def release_output(self) -> None:
        with self._lock:
            lines, self._held_lines = self._held_lines or [], None
        for line in lines:
            self._say(line)

    def send(self, number: signal.Signals) -> None:
        with self._lock:
            self._process.send_signal(number)

    def stop(self, timeout_s: float) -> None:
        with self._lock:
            self._stopping.set()
            cast(IO[str], self._process.stdin).close()
        self._keeper.join(timeout_s)
        if self._keeper.is_alive():
            self._say(f"still running after {timeout_s:g} s, so it is killed")
            self._process.kill()
            self._keeper.join()

    def _spawn(self) -> subprocess.Popen[str]:
        # In a session of its own, Ctrl-C reaches the supervisor alone, which stops the children in order.
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self._environment,
            errors="replace",
            start_new_session=True,
        )

    def _keep_running(self) -> None:
        pause_s = BACKOFF_FIRST_S
        ready = threading.Event()
        while True:
            started_at_s = time.monotonic()
            ending = self._follow(self._process, ready)
            if not ready.is_set():
                self._starts.put(self._why_it_failed(ending))
                return
            if self._stopping.is_set():
                return
            if time.monotonic() - started_at_s >= SETTLED_S:
                pause_s = BACKOFF_FIRST_S
            self._say(f"{ending}; starting it again in {pause_s:g} s")
            self._stopping.wait(pause_s)
            pause_s = min(pause_s * 2, BACKOFF_MAX_S)
            with self._lock:
                if self._stopping.is_set():
                    return
                self._process = self._spawn()

    def _follow(self, process: subprocess.Popen[str], ready: threading.Event) -> str:
        """Pass on the process's errors until it ends, and say how it ended."""

        def await_ready() -> None:
            for line in cast(IO[str], process.stdout):
                if ready.is_set():
                    continue
                if line.startswith(SERVER_LINE):
                    self.server_lines.append(line)
                else:
                    ready.set()
                    self._starts.put(None)

        with process:
            listener = threading.Thread(target=await_ready, daemon=True)
            listener.start()
            for line in cast(IO[str], process.stderr):
                self._say(line.rstrip("\n"))
            listener.join()
        code = process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def _why_it_failed(self, ending: str) -> str:
        lines = self._held_lines or []
        if lines and lines[-1].startswith("Error: "):
            return lines[-1].removeprefix("Error: ")
        return "\n".join([f"The {self.name} {ending} as it started.", *lines])

    def _say(self, line: str) -> None:
        with self._lock:
            if self._held_lines is not None:
                self._held_lines.append(line)
                return
        # A closed terminal must not end the supervision.
        with contextlib.suppress(OSError):
            click.echo(f"{self.name}: {line}", err=True)
