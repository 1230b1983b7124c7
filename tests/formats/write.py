"""Writes the data folder of this version's format: python -m tests.formats.write

Run it once for each new format number. The archives of released formats must never change.
"""

import tarfile
import tempfile
from pathlib import Path

from fleetmeter_core.records import Record
from fleetmeter_producers.proxy.journal import Journal
from fleetmeter_streams import maintenance
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import SpoolWriter, spool_partitions
from fleetmeter_warehouse.ledger.table import FORMAT_VERSION
from tests.support.books import Books, call, ndjson, timing, utc
from tests.support.processes import fleetmeter
from tests.support.samples import gpu_sample, server_sample

COMMANDS = [
    "provider model local smol --per-second 0.0004 --capabilities tools --context-window 128k --from 2026-11-01",
    "provider model openai big --per-million-input 5 --per-million-output 25 --from 2026-11-01",
    "node gpu-1 --per-gpu-hour 4.40 --from 2026-11-30T10:00 --until 2026-11-30T12:00",
    "node gpu-1 --model smol --gpus 1 --from 2026-11-30",
    "budget set --tenant a --limit 5 --per month",
    "tenant b --data local",
    "key create --tenant a --name kept --user ada --tag project=atlas",
    "close 2026-11",
]


def half_hour(call_id, tenant, start, end):
    event = call(
        id=call_id,
        tenant=tenant,
        sent_at=start,
        ended_at=end,
        input_tokens=1000,
        output_tokens=50,
        user="ada",
        tags={"env": "prod"},
    )
    return event, timing(event, queued_ms=3.1, decode_tps=41.7)


def write(folder):
    books = Books(folder / "fleetmeter-data")
    remote = {"provider": "openai", "model": "big", "credential": "openai-1", "ended_at": "2026-11-30T11:00:00Z"}
    books.store(
        *half_hour("packed-a", "a", "2026-11-30T10:00:00Z", "2026-11-30T10:30:00Z"),
        *half_hour("packed-b", "b", "2026-11-30T10:15:00Z", "2026-11-30T10:45:00Z"),
        call(id="remote", tenant="a", input_tokens=200_000, output_tokens=10_000, **remote),
        call(id="throttle", type="throttle", status=429, **remote),
        gpu_sample(utc("2026-11-30T10:00"), utilization=0.5, power_watts=300),
        server_sample(utc("2026-11-30T10:00")),
        call(id="undone", import_id="mistake"),
        {"type": "void", "import_id": "mistake"},
        b"not JSON",
    )
    maintenance.QUIET_MS = 0
    books.step.settle()
    for command in COMMANDS:
        fleetmeter(*command.split(), cwd=folder, env={"FLEETMETER_ACTOR": "admin"})
    with SpoolWriter(books.settings.spool_dir) as spool:
        spool.append("gpu-1", ndjson(*half_hour("read", "a", "2026-12-01T10:00:00Z", "2026-12-01T10:30:00Z")))
        drain(books.step, lambda: spool_partitions(books.settings.spool_dir))
        spool.append("gpu-1", ndjson(*half_hour("unread", "b", "2026-11-29T10:00:00Z", "2026-11-29T10:30:00Z")))
    journal = Journal(books.settings.data_dir / "in-flight")
    journal.note("killed", Record("gpu-1", ndjson(call(id="killed", outcome="interrupted"))))
    journal.close(keep=True)
    return books.settings.data_dir


if __name__ == "__main__":
    archive_path = Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.gz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive_path, "w:gz") as archive:
        data = write(Path(scratch))
        for part in ("ledger", "spool", "in-flight"):
            archive.add(data / part, part)
