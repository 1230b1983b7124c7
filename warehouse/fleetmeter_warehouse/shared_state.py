"""Small files that a fleet's processes share. They lie beside the ledger's table, and are no part of it."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import msgspec
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger.storage import LocalStorage, S3Storage, Storage

# Delta leaves alone a folder whose name starts with an underscore.
STATE_FOLDER = "_fleet"
# A request that hangs must end while the coordinator's lease can still be renewed by another.
_S3_SILENCE_MAX = timedelta(seconds=3)


class SharedState:
    """Every method blocks, and raises FleetmeterError if the storage fails. Nothing is flushed to disk."""

    def __init__(self, storage: Storage) -> None:
        self._url = f"{storage.url}/{STATE_FOLDER}"
        self.can_append = isinstance(storage, LocalStorage)
        self._store = _s3_store(storage) if isinstance(storage, S3Storage) else LocalStore(storage.root)

    def read(self, name: str) -> bytes | None:
        with self._naming_failures(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.get(f"{STATE_FOLDER}/{name}").bytes())
        return None

    def load[Content](self, name: str, content_type: type[Content]) -> Content | None:
        """A JSON file. One that a power cut has torn reads as missing."""
        try:
            return msgspec.json.decode(self.read(name) or b"", type=content_type)
        except ValueError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a file. No reader sees half of it."""
        with self._naming_failures():
            self._store.put(f"{STATE_FOLDER}/{name}", content, use_multipart=False)

    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless it exists. Of all who try, one gets True."""
        with self._naming_failures(), contextlib.suppress(AlreadyExistsError):
            self._store.put(f"{STATE_FOLDER}/{name}", content, mode="create")
            return True
        return False

    def append(self, name: str, content: bytes) -> None:
        """Only where `can_append`, which is on disk."""
        with self._naming_failures(), Path(self._url, name).open("ab") as file:
            file.write(content)

    def names(self, folder: str) -> list[str]:
        """The files in a folder, sorted, as `read` takes them."""
        with self._naming_failures():
            files = self._store.list(f"{STATE_FOLDER}/{folder}").collect()
        return sorted(file["path"].removeprefix(f"{STATE_FOLDER}/") for file in files)

    def delete(self, name: str) -> None:
        with self._naming_failures(), contextlib.suppress(FileNotFoundError):
            self._store.delete(f"{STATE_FOLDER}/{name}")

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise FleetmeterError(f"Cannot use {self._url}: {str(error).partition('\n')[0]}") from error


def _s3_store(storage: S3Storage) -> S3Store:
    timeouts = {"connect_timeout": _S3_SILENCE_MAX, "read_timeout": _S3_SILENCE_MAX}
    return storage.object_store(timeouts, {"max_retries": 1, "retry_timeout": _S3_SILENCE_MAX})
