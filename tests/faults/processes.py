"""Processes that start in milliseconds, since they are forked from one that has done the imports."""

import contextlib
import multiprocessing
import os
import signal
import threading

from tests.faults import roles

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.faults.preload"])
_READY = ("The proxy is at", "The API and the dashboard are at", "Worker reading", "Shipping", "Compacting")
# Starting a process also reaps those that have ended, and two threads must not both read one's exit code.
_reaping = threading.Lock()


class Process:
    def __init__(self, arguments, folder, machine):
        self.output = ""
        (news, self._news), (heard, said) = _CONTEXT.Pipe(duplex=False), _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=roles.run, args=([*map(str, arguments)], folder, machine, news, said))
        with news, said, _reaping:
            self._process.start()
        self._listener = threading.Thread(target=self._listen, args=(heard,), daemon=True)
        self._listener.start()

    @property
    def exit_code(self):
        """None until it has ended and all of its output is here."""
        with _reaping:
            return None if self._listener.is_alive() else self._process.exitcode

    @property
    def is_ready(self):
        return self.exit_code is None and any(line in self.output for line in _READY)

    def tell(self, machine):
        with contextlib.suppress(OSError):
            self._news.send(machine)

    def send(self, number):
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        self._listener.join()

    def _listen(self, heard):
        with heard:
            while data := os.read(heard.fileno(), 2**16):
                self.output += data.decode(errors="replace")
