"""Where the ledger's files live: a local folder or S3."""

import os
from pathlib import Path

import pyarrow.fs

from fleetmeter_core.settings import Settings


class LocalStorage:
    def __init__(self, folder: Path) -> None:
        self.url = self.root = str(folder.resolve())
        self.filesystem = pyarrow.fs.LocalFileSystem()
        self.delta_options: dict[str, str] = {}

    def make_room_for(self, path: str) -> None:
        folder = Path(self.root, path).parent
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            _fsync(folder.parent)
            _fsync(folder.parent.parent)

    def make_durable(self, path: str) -> None:
        """Neither Arrow nor Delta flushes to disk, and the spool is deleted on the strength of what they wrote."""
        file = Path(self.root, path)
        _fsync(file)
        _fsync(file.parent)


class S3Storage:
    """Keys, region and endpoint come from the standard AWS_* variables."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.root = self.url.removeprefix("s3://")
        endpoint = os.environ.get("AWS_ENDPOINT_URL")
        self.filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=os.environ.get("AWS_REGION"))
        self.delta_options = {"allow_http": "true"} if endpoint and endpoint.startswith("http://") else {}

    def make_room_for(self, path: str) -> None:
        """S3 has no folders."""

    def make_durable(self, path: str) -> None:
        """An object is durable once it is written."""


Storage = LocalStorage | S3Storage


def open_storage(settings: Settings) -> Storage:
    return S3Storage(settings.ledger.url) if settings.ledger.url else LocalStorage(settings.data_dir / "ledger")


def _fsync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
