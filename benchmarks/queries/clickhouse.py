"""The same calls in a MergeTree, laid out as ClickHouse's guide to schema design advises."""

import contextlib
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from tests.support.processes import run
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached

VERSION = "4.4.0"

# The narrowest types, Nullable only where the calls have nulls, and a sorting key that starts with a filter's column.
COLUMNS = {
    **dict.fromkeys(("tenant", "node", "provider", "model", "outcome"), "LowCardinality(String)"),
    "job": "String",
    # ClickHouse advises LowCardinality up to 10,000 values, and says that it may do harm from 100,000.
    "user": "String",
    "tags": "Map(LowCardinality(String), LowCardinality(String))",
    "ended_at": "DateTime64(6, 'UTC')",
    **dict.fromkeys(("input_tokens", "cached_tokens", "output_tokens", "microseconds"), "UInt32"),
    "cost": "Decimal64(12)",
    **dict.fromkeys(("queued_ms", "prompt_tps", "decode_tps", "concurrency"), "Float32"),
    "first_token_ms": "Nullable(Float32)",
}


class ClickHouse:
    def __init__(self, process):
        self._process = process

    def ask(self, sql):
        """The seconds that it took inside ClickHouse's own process, and the rows."""
        print(json.dumps(sql), file=self._process.stdin, flush=True)
        seconds, rows = json.loads(self._process.stdout.readline())
        return seconds, [json.loads(row, parse_float=Decimal) for row in rows.splitlines()]


@contextlib.contextmanager
def clickhouse_of(settings):
    """A table `calls` of that ledger's calls, loaded once and kept."""

    def load(folder):
        with _session(folder) as clickhouse:
            columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
            values = ", ".join(COLUMNS).replace("microseconds", "dateDiff('microsecond', sent_at, ended_at)")
            files = f"file('{settings.data_dir}/ledger/kind=call/*/*.parquet')"
            layout = "ENGINE = MergeTree ORDER BY (tenant, ended_at) SETTINGS old_parts_lifetime = 0"
            clickhouse.ask("CREATE DATABASE fleet")
            clickhouse.ask(f"CREATE TABLE fleet.calls ({columns}) {layout}")
            clickhouse.ask(f"INSERT INTO fleet.calls SELECT {values} FROM {files}")
            clickhouse.ask("OPTIMIZE TABLE fleet.calls FINAL")

    with _session(cached(f"clickhouse-{settings.data_dir.name}", load)) as clickhouse:
        clickhouse.ask("USE fleet")
        yield clickhouse


@contextlib.contextmanager
def _session(folder):
    def install(environment):
        run(sys.executable, "-m", "venv", environment)
        run(environment / "bin/pip", "install", "--quiet", f"chdb=={VERSION}", timeout_s=DOWNLOAD_TIMEOUT_S)

    command = [cached(f"chdb-{VERSION}", install) / "bin/python", Path(__file__).with_name("with_chdb.py"), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ClickHouse(process)
