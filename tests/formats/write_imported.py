"""Writes format-1-imported.tar.gz: python -m tests.formats.write_imported PYTHON

PYTHON has the Fleetmeter of commit 582b62e. The archive holds books in euros with an import, keys and a closed
month, and beside them what that program said of them.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# Format 1 left the last two columns out. The twins are two calls, and the first row is in November only in Berlin.
USAGE = """ended_at,seconds,tenant,job,input_tokens,output_tokens,user,tags
2026-10-31T23:30:00Z,60,a,nightly,1000000,1000,ada,project=atlas
2026-11-10T10:30:00Z,1800,a,,2000000,2000,bob,
2026-11-10T10:30:00Z,1800,a,,2000000,2000,ada,not tags at all
2026-11-10T10:45:00Z,1800,b,,500000,0,,project=borealis
2026-12-02T09:00:00Z,5,b,chat,700000,300,cy,
"""
IMPORT = "import usage.csv --set node=gpu-1 --set provider=local --set model=smol"
COMPACTING_AT_ONCE = "import fleetmeter.cli, fleetmeter_warehouse.upkeep as u; u.QUIET_MS = 0; fleetmeter.cli.main()"
CHANGES = [
    "provider model local smol --per-million-input 2 --per-million-output 10 --from 2026-10-01",
    "provider model local smol --per-million-input 3 --from 2026-10-01",
    "node gpu-1 --per-gpu-hour 4.40 --from 2026-11-10 --until 2026-11-11",
    "budget set --tenant a --limit 500 --per month",
    IMPORT,
    "close 2026-11",
]
REPORTS = [
    "usage --by tenant,job --bucket month --format json",
    "gpus --by day,tenant --format json",
    "prices list --format csv",
    *(f"export --month 2026-11 --format {name}" for name in ("csv", "focus")),
    "export --month 2026-12",
]


def write(python, folder):
    def run(command):
        return subprocess.run(
            [python, "-c", COMPACTING_AT_ONCE, *command.split()], cwd=folder, check=True, capture_output=True, text=True
        ).stdout

    (folder / "usage.csv").write_text(USAGE)
    (folder / "fleetmeter.toml").write_text('[billing]\ncurrency = "EUR"\ntimezone = "Europe/Berlin"\n')
    for command in CHANGES:
        run(command)
    keys = {name: run(f"key create --tenant a --name {name}").strip() for name in ("kept", "revoked")}
    run(f"key revoke {keys['revoked']}")
    said = {"keys": keys, "reports": {command: run(command) for command in REPORTS}}
    (folder / "said.json").write_text(json.dumps(said, indent=1))


if __name__ == "__main__":
    archive_path = Path(__file__).with_name("format-1-imported.tar.gz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive_path, "w:gz") as archive:
        write(sys.argv[1], Path(scratch))
        for part in ("usage.csv", "said.json", "fleetmeter-data/ledger", "fleetmeter-data/billing.json"):
            archive.add(Path(scratch, part), part)
