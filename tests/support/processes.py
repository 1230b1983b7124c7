"""Child processes for tests and benchmarks: commands that finish, and daemons that are always cleaned up."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

FLEETMETER = (sys.executable, "-m", "fleetmeter")
DEADLINE_S = 90

# Below the range that the system hands out, so that no outgoing connection takes a port while its server is down.
_PORTS = range(12_000, 32_000)
_ports_given = set()


def free_port():
    while True:
        port = random.SystemRandom().choice(_PORTS)
        if port not in _ports_given:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("127.0.0.1", port))
                _ports_given.add(port)
                return port


def wait_until(condition, what=None, *, timeout_s=DEADLINE_S, every_s=0.05):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s} s for {what or condition.__name__}")
        time.sleep(every_s)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def answers(url):
    """Whether a GET of `url` succeeds."""
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def child_environment(extra=None):
    """This process's environment without the developer's own Fleetmeter settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLEETMETER_")}
    return inherited | {"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in (extra or {}).items()}


def run(*command, cwd=None, env=None, check=True, timeout_s=DEADLINE_S, input=None):
    """Run a program to its end. With `check`, a failure raises an error that shows its output."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=child_environment(env),
        input=input or "",
        capture_output=True,
        text=True,
        timeout=timeout_s,
        check=False,
    )
    if check and done.returncode:
        raise AssertionError(f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def fleetmeter(*arguments, cwd, **options):
    """Run a `fleetmeter` command in `cwd`, which holds its default data folder and settings."""
    return run(*FLEETMETER, *arguments, cwd=cwd, **options)


class Daemon:
    """A program in a process group of its own. Leaving its `with` block ends the whole group."""

    def __init__(self, *command, cwd=None, env=None):
        self.command = [str(word) for word in command]
        descriptor, path = tempfile.mkstemp(prefix="fleetmeter-daemon-", suffix=".log")
        self._log = Path(path)
        self._last_output = None
        with os.fdopen(descriptor, "ab") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=cwd,
                env=child_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process.poll() is None

    @property
    def output(self):
        """Standard output and error so far, together."""
        return self._log.read_text(errors="replace") if self._last_output is None else self._last_output

    def wait_until(self, condition, what=None, *, timeout_s=DEADLINE_S):
        """Like `wait_until`, but a failure comes as soon as the program exits, and shows its output."""

        def settled():
            was_running = self.running
            value = condition()
            if not value and not was_running:
                raise AssertionError(f"{' '.join(self.command)} exited with {self.process.returncode}:\n{self.output}")
            return value

        try:
            return wait_until(settled, what or condition.__name__, timeout_s=timeout_s)
        except TimeoutError as error:
            raise TimeoutError(f"{error}. {' '.join(self.command)} said:\n{self.output[-5000:]}") from None

    def wait_for_output(self, text, **options):
        self.wait_until(lambda: text in self.output, repr(text), **options)

    def wait_for_port(self, port, **options):
        self.wait_until(lambda: is_listening(port), f"port {port}", **options)

    def wait_for_url(self, url, **options):
        self.wait_until(lambda: answers(url), url, **options)

    def wait(self, timeout_s=DEADLINE_S):
        """Wait for the program to exit by itself, and return its exit code."""
        self.wait_until(lambda: not self.running, "the exit", timeout_s=timeout_s)
        return self.process.returncode

    def send(self, number):
        """Signal the whole group, as a terminal does."""
        # macOS answers EPERM for a group of which only zombies are left.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def stop(self, number=signal.SIGINT, timeout_s=DEADLINE_S):
        """Press Ctrl-C, and return the exit code."""
        self.send(number)
        return self.wait(timeout_s)

    def kill(self):
        """kill -9 the whole group."""
        if self._last_output is None:
            self.send(signal.SIGKILL)
            self.process.wait()
            self._last_output = self.output
            self._log.unlink()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.kill()
        if error is not None:
            print(f"--- {' '.join(self.command)}\n{self.output[-5000:]}", file=sys.stderr)


def fleetmeter_daemon(*arguments, cwd, env=None):
    return Daemon(*FLEETMETER, *arguments, cwd=cwd, env=env)
