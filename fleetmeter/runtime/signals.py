import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def stop_on_signals(on_reload: Callable[[], None] = lambda: None) -> Iterator[threading.Event]:
    """An event that Ctrl-C, SIGTERM or a closed terminal sets, in place of ending the process."""
    stop = threading.Event()
    with handled(signal.SIGINT, stop.set), handled(signal.SIGTERM, stop.set), reload_on_hangup(on_reload):
        yield stop


def reload_on_hangup(on_reload: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """SIGHUP asks for a reload. A terminal sends it too when it closes, and then it means stop, except under nohup."""
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    terminals = [] if is_nohup else [stream for stream in range(3) if os.isatty(stream)]
    return handled(
        signal.SIGHUP, lambda: on_reload() if all(map(os.isatty, terminals)) else os.kill(os.getpid(), signal.SIGTERM)
    )


@contextlib.contextmanager
def handled(number: signal.Signals, action: Callable[[], None]) -> Iterator[None]:
    # The action gets a thread, since the handler may have interrupted this one inside a lock that the action needs.
    before = signal.signal(number, lambda *details: threading.Thread(target=action).start())
    try:
        yield
    finally:
        signal.signal(number, before)
