"""Where the ledger's files live: a local folder or S3."""

import contextlib
import glob
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import pyarrow.fs
from deltalake.exceptions import DeltaError

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_transport.disk import flush


class Storage:
    # One place, as people and DuckDB, as Arrow and as Delta write it.
    url: str
    root: str
    delta_uri: str
    filesystem: pyarrow.fs.FileSystem
    delta_options: dict[str, str]

    def modified_at(self, path: str) -> datetime | None:
        """None if there is no such file."""
        time: datetime | None = self.filesystem.get_file_info(f"{self.root}/{path}").mtime
        return time

    def exists(self, path: str) -> bool:
        return self.modified_at(path) is not None

    def times_in(self, folder: str) -> dict[str, datetime]:
        """When each file in a folder was modified, by its path."""
        listed = self.filesystem.get_file_info(pyarrow.fs.FileSelector(f"{self.root}/{folder}"))
        return {f"{folder}/{file.base_name}": file.mtime for file in listed if file.is_file}

    def write(self, path: str, content: bytes) -> int:
        """Write a file durably, and return its size."""
        with self.naming_failures():
            self.make_room_for(path)
            with self.filesystem.open_output_stream(f"{self.root}/{path}") as output:
                output.write(content)
            self.make_durable(path)
        return len(content)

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
        except (DeltaError, OSError) as error:
            cause = " ".join(str(error).split())
            raise FleetmeterError(f"Cannot use the ledger in {self.url}: {cause}") from error


class LocalStorage(Storage):
    def __init__(self, folder: Path) -> None:
        self.url = self.root = str(folder.resolve())
        if "\\" in self.root and glob.escape(self.root) != self.root:
            raise FleetmeterError(f"DuckDB cannot read {self.root}, which has both a backslash and one of * ? [.")
        self.delta_uri = folder.resolve().as_uri()
        self.filesystem = pyarrow.fs.LocalFileSystem()
        self.delta_options = {}

    def make_room_for(self, path: str) -> None:
        folder = Path(self.root, path).parent
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            flush(folder.parent)
            flush(folder.parent.parent)

    def make_durable(self, path: str) -> None:
        # Neither Arrow nor Delta flushes to disk, and the spool is deleted on the strength of what they wrote.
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
        self.delta_uri = f"s3://{quote(self.root)}"
        # Arrow writes the files and Delta the log. Left alone, they heed different variables.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        self.filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=region)
        self.delta_options = {}
        if region:
            self.delta_options["aws_region"] = region
        if endpoint:
            self.delta_options |= {"aws_endpoint_url": endpoint, "allow_http": str(endpoint.startswith("http://"))}


def open_storage(settings: Settings) -> Storage:
    return S3Storage(settings.ledger.url) if settings.ledger.url else LocalStorage(settings.data_dir / "ledger")
