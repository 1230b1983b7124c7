"""Where the ledger's files live: a local folder or S3."""

import contextlib
import fcntl
import glob
import os
import secrets
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.fs
lazy import obstore.exceptions
lazy import obstore.store

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_transport.disk import flush, replace_durably

_CHECK_FILE = "_conditional_writes"


class Storage:
    # One place, as people and DuckDB write it, and as Arrow does.
    url: str
    root: str
    filesystem: pyarrow.fs.FileSystem

    @property
    def place(self) -> str:
        """Short, the same for all who use these very files, and different for a copy of them."""
        return f"{zlib.crc32(repr(self._whereabouts).encode()):08x}"

    @property
    @abstractmethod
    def _whereabouts(self) -> object: ...

    def modified_at(self, path: str) -> datetime | None:
        """None if there is no such file."""
        time: datetime | None = self.filesystem.get_file_info(f"{self.root}/{path}").mtime
        return time

    def exists(self, path: str) -> bool:
        return self.modified_at(path) is not None

    def times_in(self, folder: str, *, recursive: bool = False) -> dict[str, datetime]:
        """When each file in a folder was modified, by its path."""
        place = f"{self.root}/{folder}".removesuffix("/")
        listed = self.filesystem.get_file_info(pyarrow.fs.FileSelector(place, True, recursive))
        return {file.path.removeprefix(f"{self.root}/"): file.mtime for file in listed if file.is_file}

    def paths_in(self, folder: str) -> Iterable[str]:
        return self.times_in(folder)

    def read(self, path: str) -> bytes:
        """Raises FileNotFoundError if there is no such file."""
        with self.filesystem.open_input_file(f"{self.root}/{path}") as file:
            content: bytes = file.read()
        return content

    @abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Durably, and so that no reader sees half of it."""

    @abstractmethod
    def create(self, path: str, content: bytes) -> bool:
        """As `write`, but return False if the file exists. Of several who try at once, one succeeds."""

    def check_conditional_writes(self) -> None:
        """Raise unless `create` can be relied on."""

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Keeps out other processes that ask for it, where there are locks."""
        return contextlib.nullcontext()

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{path}")

    def make_room_for(self, path: str) -> None:
        """Create the folders above a file, where there are folders."""

    def make_durable(self, path: str) -> None:
        """Let a written file survive a power cut, where it does not already."""

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = " ".join(str(error).split())
            raise FleetmeterError(f"Cannot use the ledger in {self.url}: {cause}") from error


class LocalStorage(Storage):
    def __init__(self, folder: Path) -> None:
        self.url = self.root = str(folder.resolve())
        if "\\" in self.root and glob.escape(self.root) != self.root:
            raise FleetmeterError(f"DuckDB cannot read {self.root}, which has both a backslash and one of * ? [.")
        self.filesystem = pyarrow.fs.LocalFileSystem()

    @cached_property
    def _whereabouts(self) -> object:
        # A copy may have the same path on another machine, or in another container. The inode is that of the folder
        # above, so that a backup which is put in the ledger's place is no copy.
        machine = Path("/etc/machine-id")
        return self.root, Path(self.root).parent.stat().st_ino, machine.is_file() and machine.read_bytes()

    def paths_in(self, folder: str) -> Iterable[str]:
        with contextlib.suppress(FileNotFoundError):
            return [f"{folder}/{name}" for name in os.listdir(f"{self.root}/{folder}")]  # noqa: PTH208
        return ()

    def write(self, path: str, content: bytes) -> None:
        with self.naming_failures():
            self.make_room_for(path)
            replace_durably(file := Path(self.root, path), content)
            flush(file.parent)

    def create(self, path: str, content: bytes) -> bool:
        file = Path(self.root, path)
        draft = file.with_name(f".{file.name}.{secrets.token_hex(8)}")
        with self.naming_failures():
            self.make_room_for(path)
            try:
                draft.write_bytes(content)
                flush(draft)
                file.hardlink_to(draft)
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
            flush(file.parent)
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        folder = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def make_room_for(self, path: str) -> None:
        folder = Path(self.root, path).parent
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            flush(folder.parent)
            flush(folder.parent.parent)

    def make_durable(self, path: str) -> None:
        # Arrow does not flush to disk, and the spool is deleted on the strength of what it wrote.
        file = Path(self.root, path)
        flush(file)
        flush(file.parent)


class S3Storage(Storage):
    """Keys, region and endpoint come from the standard AWS_* variables."""

    def __init__(self, url: str) -> None:
        if "?" in url:
            raise FleetmeterError(f"DuckDB cannot read {url}, which has a question mark.")
        self.url = url.rstrip("/")
        self.root = self.url.removeprefix("s3://")
        # Arrow writes the files and obstore the log. Left alone, they heed different variables.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        # Opened late, a small file is one request, and not the three of an upload in parts.
        self.filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=region, allow_delayed_open=True)
        options = {"aws_region": region, "aws_endpoint_url": endpoint}
        self._options: Any = {name: value for name, value in options.items() if value}
        self._endpoint = endpoint or ""

    @property
    def _whereabouts(self) -> object:
        return self.url, self._endpoint.rstrip("/")

    def write(self, path: str, content: bytes) -> None:
        with self.naming_failures(), self.filesystem.open_output_stream(f"{self.root}/{path}") as output:
            output.write(content)

    def create(self, path: str, content: bytes) -> bool:
        try:
            self._creator.put(path, content, mode="create", use_multipart=False)
        except obstore.exceptions.AlreadyExistsError:
            return False
        except (obstore.exceptions.BaseError, OSError) as error:
            cause = " ".join(str(error).partition("Debug source")[0].split())
            raise FleetmeterError(f"Cannot use the ledger in {self.url}: {cause}") from error
        return True

    def check_conditional_writes(self) -> None:
        # The file stays, so from the second start on this takes one request.
        if self.create(_CHECK_FILE, b"") and self.create(_CHECK_FILE, b""):
            raise FleetmeterError(
                f"The store of {self.url} ignores conditional writes (If-None-Match), so two writers could overwrite "
                "each other's commits. Use one that honours them, as Amazon S3 and SeaweedFS do."
            )

    def object_store(self, timeouts: Any = None, retries: Any = None) -> obstore.store.S3Store:
        """A client that has conditional writes, which Arrow lacks."""
        bucket, _, prefix = self.root.partition("/")
        client: Any = {"allow_http": self._endpoint.startswith("http://"), **(timeouts or {})}
        return obstore.store.S3Store(
            bucket, prefix=prefix or None, config=self._options, client_options=client, retry_config=retries
        )

    @cached_property
    def _creator(self) -> obstore.store.S3Store:
        return self.object_store()


def open_storage(settings: Settings) -> Storage:
    return S3Storage(settings.ledger.url) if settings.ledger.url else LocalStorage(settings.data_dir / "ledger")
