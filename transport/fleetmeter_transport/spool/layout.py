"""The spool's stored format."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.spool_counts import SpoolCount

FORMAT_VERSION = 1
SEGMENT_SUFFIX = f".v{FORMAT_VERSION}.ndjson"

# A position is a segment's number times this, plus an offset in it. A writer never reopens a segment,
# so a position stays true even if a power cut shortens the file that it points into.
SEGMENT_SPAN = 2**32


class Header(msgspec.Struct, tag="record", tag_field="type", omit_defaults=True, gc=False):
    """The line before each record. Its length tells a whole record from a torn one."""

    key: str
    size: int
    # None for a record without calls. With a size of 0, the header is there for the count alone.
    count: SpoolCount | None = None


HEADER_START = b'{"type":"record",'


def segment_path(partition: Path, number: int) -> Path:
    return partition / f"{number:09d}{SEGMENT_SUFFIX}"


def segment_numbers(partition: Path) -> list[int]:
    numbers = []
    for path in partition.glob("[0-9]*.v*.ndjson"):
        if not path.name.endswith(SEGMENT_SUFFIX):
            raise FleetmeterError(f"{path} was written by a newer Fleetmeter. Upgrade this one to read it.")
        numbers.append(int(path.name.removesuffix(SEGMENT_SUFFIX)))
    return sorted(numbers)


def stored_folder(partition: Path) -> Path:
    """Where segments stay for a while after the embedded worker has stored them."""
    return partition / "stored"


def hold_lock(held: ExitStack, path: Path, *, shared: bool = False) -> None:
    """Lock a file until `held` is closed, or raise BlockingIOError."""
    fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    held.callback(os.close, fd)
    fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def bar_earlier_shippers(held: ExitStack, partition: Path) -> None:
    """A shipper of the earlier release needs this lock to itself. It drops the counts, so calls would seem lost."""
    hold_lock(held, partition / "shipper.lock", shared=True)


def journal_folder(spool: Path) -> Path:
    """Where proxies note their calls in flight."""
    return spool.with_name("in-flight")


def partition_paths(spool: Path) -> list[Path]:
    return sorted(spool.glob("lane-*"))
