"""Records, and the logs that hold them. A record is whole lines of NDJSON: a spool write, a Kafka message or a body."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fleetmeter_core.spool_counts import SpoolCount

RECORD_BYTES_MAX = 16 * 2**20

# All control events share one Kafka key, so that they keep their order.
CONTROL_KEY = "control"
# The checksum of a position that follows no record, such as a transaction's end or an accepted loss.
NO_CHECKSUM = 0


class Record(NamedTuple):
    # What its calls compete for: the node for local calls, the credential for remote ones.
    key: str
    lines: bytes


@dataclass(frozen=True)
class Chunk:
    """The records of one log from position `start` up to `end`. A log is a spool partition or a Kafka partition."""

    log: str
    start: int
    end: int
    records: Sequence[bytes]
    # Where each record stands in the log, to tell a rejected line's origin.
    offsets: Sequence[int]
    # A checksum of the last record, for a log that could be replaced by another of the same name.
    checksum: int | None = None
    # Why records between `start` and the first of these are gone for good, if some are. It is kept in `rejects`.
    gap: str | None = None
    # Reading stopped at a size limit, so more is probably waiting.
    cut_short: bool = False
    # Which of their spools' calls the records hold.
    counts: Sequence[SpoolCount] = ()


class Log(Protocol):
    """A log that the embedded runner can read."""

    @property
    def name(self) -> str: ...

    def read_chunk(self, position: int, checksum: int | None, bytes_max: int) -> Chunk | None:
        """What follows `position`, if anything does. If `checksum` shows that the log was replaced, all of it."""

    def release(self, position: int) -> None:
        """All before `position` is safe elsewhere, and may be deleted."""
