"""New settings for a running proxy or API, on SIGHUP or when `fleetmeter reload` asks.

The command asks through files in DATA/reload, and not by a signal: it needs an answer, and a process id means nothing
in another container. Each process keeps a file of its own locked there, and writes its answers into it.
"""

import contextlib
import fcntl
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import msgspec
from msgspec.structs import fields, replace

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_transport.disk import replace_durably

POLL_S = 0.5
ANSWER_TIMEOUT_S = 30

# What each role applies while it runs: whole tables, or single keys. A change to anything else needs a restart.
_LIVE = {
    "proxy": (
        *("upstream", "pool", "proxy.cert_file", "proxy.key_file", "proxy.request_bytes_max", "proxy.held_bytes_max"),
        *("proxy.tenant_held_percent", "proxy.keep_alive_s", "proxy.shutdown_notice_s", "proxy.shutdown_grace_s"),
    ),
    "api": ("api.cert_file", "api.key_file", "ingest", "upstream"),
}
# The tables that a role does not read.
_OF_OTHERS = {"proxy": ("api", "ledger", "billing", "ingest"), "api": ("proxy", "pool")}

log = logging.getLogger(__name__)


class ReloadAnswer(msgspec.Struct):
    request: str
    applied: bool
    lines: list[str]


class Reloads:
    """A process's side. It reloads from `start` on, and to the end of the `with` block."""

    def __init__(self, role: str, settings: Settings, load: Callable[[], Settings]) -> None:
        self._role, self._settings, self._load = role, settings, load
        self._folder = _folder(settings)
        self._file: IO[bytes] | None = None
        self._wanted = threading.Event()
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended = True
        if self._file:
            with self._file, contextlib.suppress(OSError):
                Path(self._file.name).unlink()

    def ask(self) -> None:
        self._wanted.set()

    def start(self, apply: Callable[[Settings], list[str]]) -> None:
        """`apply` changes nothing if it raises, and returns what there is to say of the new settings."""
        answered = _read_request(self._folder)
        # On a folder that cannot be written, SIGHUP still works.
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder / f"{self._role}.{secrets.token_hex(4)}.json").open("wb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
        threading.Thread(target=self._follow, args=(apply, answered), name="reloads", daemon=True).start()

    def _follow(self, apply: Callable[[Settings], list[str]], answered: str) -> None:
        while not self._ended:
            is_signalled = self._wanted.wait(POLL_S)
            request = _read_request(self._folder) or answered
            if self._ended or not (is_signalled or request != answered):
                continue
            self._wanted.clear()
            answer, answered = ReloadAnswer(request, *self._reload(apply)), request
            log.warning("\n".join(answer.lines))
            if self._file:
                with contextlib.suppress(OSError, ValueError):
                    self._file.write(msgspec.json.encode(answer) + b"\n")

    def _reload(self, apply: Callable[[Settings], list[str]]) -> tuple[bool, list[str]]:
        try:
            settings, waiting = live_part(self._role, self._settings, self._load())
            lines = apply(settings)
        except FleetmeterError as error:
            return False, [f"Kept the old settings. {error}"]
        except Exception:
            # If this thread ended, every later reload would go unanswered.
            log.exception("A reload failed.")
            return False, ["The reload failed. Its log says why."]
        self._settings = settings
        restart = [f"These change only at a restart: {', '.join(waiting)}."] if waiting else []
        return True, ["Reloaded the settings.", *lines, *restart]


def live_part(role: str, old: Settings, new: Settings) -> tuple[Settings, list[str]]:
    """The old settings with those of the new that the role can apply, and the names of those that it cannot."""
    if getattr(old, role).scheme != getattr(new, role).scheme:
        raise FleetmeterError("Turning TLS on or off needs a restart.")
    waiting: list[str] = []

    def merged(before: Any, after: Any, name: str) -> Any:
        if name in _LIVE[role] or before == after:
            return after
        if name in _OF_OTHERS[role]:
            return before
        if not isinstance(before, msgspec.Struct) or type(before) is not type(after):
            waiting.append(name)
            return before
        values = {
            each.name: merged(
                getattr(before, each.name), getattr(after, each.name), f"{name}.{each.encode_name}".lstrip(".")
            )
            for each in fields(before)
        }
        return replace(before, **values)

    return merged(old, new, ""), waiting


def reload_all(settings: Settings) -> Iterator[tuple[str, ReloadAnswer]]:
    """Ask every process on the data folder to reload, and give each one's role and answer."""
    folder, request = _folder(settings), secrets.token_hex(8)
    running = [path for path in sorted(folder.glob("*.json"), reverse=True) if _is_running(path)]
    if not running:
        raise FleetmeterError(f"No proxy or API is running on {settings.data_dir}. Give the --data that it has.")
    replace_durably(folder / "request", request.encode())
    give_up_at = time.monotonic() + ANSWER_TIMEOUT_S
    for path in running:
        while not (answer := _answer(path, request)) and _is_running(path) and time.monotonic() < give_up_at:
            time.sleep(0.05)
        yield path.name.partition(".")[0], answer or ReloadAnswer(request, False, ["It did not answer."])


def _folder(settings: Settings) -> Path:
    return settings.data_dir / "reload"


def _read_request(folder: Path) -> str:
    try:
        return (folder / "request").read_text(errors="replace")
    except OSError:
        return ""


def _answer(path: Path, request: str) -> ReloadAnswer | None:
    # The last line may be half written, and is then read again.
    with contextlib.suppress(OSError, ValueError):
        answers = msgspec.json.Decoder(ReloadAnswer).decode_lines(path.read_bytes())
        return next((answer for answer in answers if answer.request == request), None)
    return None


def _is_running(path: Path) -> bool:
    """The file of a process that was killed is deleted."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
