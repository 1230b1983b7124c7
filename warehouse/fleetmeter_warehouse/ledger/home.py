"""Where a ledger that works with Kafka lives. In any other place it is a copy, and must leave the original alone."""

import zlib
from contextlib import suppress

from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_warehouse.ledger.table import Change, Conflict, Ledger

# Kept as a position, so that a copy has it too. It is a checksum of the place.
HOME = "#home"


def claim_home(ledger: Ledger, *, even_if_taken: bool = False) -> None:
    here = _checksum(ledger)
    while (home := (snapshot := ledger.snapshot()).position(HOME)) != here and (even_if_taken or not home):
        with suppress(Conflict):
            ledger.commit(snapshot, Change(positions={HOME: here}))


def is_copy(ledger: Ledger) -> bool:
    return ledger.snapshot().position(HOME) not in (None, 0, _checksum(ledger))


def consumer_group(ledger: Ledger, settings: KafkaSettings) -> str:
    """Workers of one group share out the partitions, so each copy needs its own."""
    if settings.group:
        return f"{settings.group}.{ledger.storage.place}" if is_copy(ledger) else settings.group
    return f"{settings.topic}.{str(ledger.snapshot().table_id)[:8]}.{ledger.storage.place}"


def _checksum(ledger: Ledger) -> int:
    return zlib.crc32(ledger.storage.place.encode()) + 1
