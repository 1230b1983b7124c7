"""DATA/edge: the last known policy, and the way to a coordinator that shares this data folder."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import Policy
from fleetmeter_core.settings import Settings
from fleetmeter_transport.disk import replace_durably


class Access(msgspec.Struct, frozen=True):
    url: str
    token: str
    # The process that wrote it.
    api: str | None = None


class PrivateFile[Content]:
    """A JSON file that only its owner may read. It is replaced whole, so a reader never sees half of it."""

    def __init__(self, path: Path, decode: Callable[[bytes], Content]) -> None:
        self.path = path
        self._decode = decode
        self._known: tuple[tuple[int, int], Content] | None = None

    def read(self) -> Content | None:
        """None if there is no such file. Reading an unchanged one costs a stat."""
        try:
            status = self.path.stat()
            identity = status.st_ino, status.st_mtime_ns
            if self._known is None or self._known[0] != identity:
                self._known = identity, self._decode(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise FleetmeterError(f"Cannot read {self.path}: {error}. `fleetmeter api` writes it anew.") from error
        return self._known[1]

    def write(self, content: Content) -> None:
        replace_durably(self.path, msgspec.json.encode(content), mode=0o600)


def coordinator_folder(data_dir: Path) -> Path:
    return data_dir / "edge"


def policy_file(data_dir: Path) -> PrivateFile[Policy]:
    return PrivateFile(coordinator_folder(data_dir) / "policy.json", msgspec.json.Decoder(Policy).decode)


def access_file(data_dir: Path) -> PrivateFile[Access]:
    return PrivateFile(coordinator_folder(data_dir) / "access.json", msgspec.json.Decoder(Access).decode)


def keep_policy(settings: Settings, policy: Policy) -> None:
    """Write the policy for this folder's proxies, unless the settings say that theirs comes from `[edge] url`."""
    if settings.coordinator.url is not None:
        return
    file = policy_file(settings.data_dir)
    with contextlib.suppress(FleetmeterError):
        if (file.read() or Policy()).version == policy.version:
            return
    file.write(policy)
