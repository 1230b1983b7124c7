"""Where the ledger's files live: a local folder or S3."""

import os
from datetime import datetime
from pathlib import Path

import pyarrow.fs

from fleetmeter_core.settings import Settings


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

    def make_room_for(self, path: str) -> None:
        """Create the folders above a file, where there are folders."""

    def make_durable(self, path: str) -> None:
        """Let a written file survive a power cut, where it does not already."""


class LocalStorage(Storage):
    def __init__(self, folder: Path) -> None:
        self.url = self.root = str(folder.resolve())
        self.delta_uri = folder.resolve().as_uri()
        self.filesystem = pyarrow.fs.LocalFileSystem()
        self.delta_options = {}

    def make_room_for(self, path: str) -> None:
        folder = Path(self.root, path).parent
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            _fsync(folder.parent)
            _fsync(folder.parent.parent)

    def make_durable(self, path: str) -> None:
        # Neither Arrow nor Delta flushes to disk, and the spool is deleted on the strength of what they wrote.
        file = Path(self.root, path)
        _fsync(file)
        _fsync(file.parent)


class S3Storage(Storage):
    """Keys, region and endpoint come from the standard AWS_* variables."""

    def __init__(self, url: str) -> None:
        self.url = self.delta_uri = url.rstrip("/")
        self.root = self.url.removeprefix("s3://")
        endpoint = os.environ.get("AWS_ENDPOINT_URL")
        self.filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=os.environ.get("AWS_REGION"))
        self.delta_options = {"allow_http": "true"} if endpoint and endpoint.startswith("http://") else {}


def open_storage(settings: Settings) -> Storage:
    return S3Storage(settings.ledger.url) if settings.ledger.url else LocalStorage(settings.data_dir / "ledger")


def _fsync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
