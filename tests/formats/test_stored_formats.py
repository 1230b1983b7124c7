"""What each format stored must open, whole, in every later release."""

import json
import tarfile
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter_producers.proxy.recorder import Recorder
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from fleetmeter_warehouse.ledger.table import FORMAT_VERSION
from tests.support.books import Books

pytestmark = pytest.mark.catalog


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_data_folder_opens_with_its_totals_and_goes_on(version, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    books = Books(tmp_path)

    def run(*words):
        result = CliRunner().invoke(main, [*words, "--data", str(tmp_path)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def statement(month):
        lines = json.loads(run("export", "--month", month, "--format", "json"))
        return [(line["line"], line["tenant"], line["charges"], line["allocated_gpu_cost"]) for line in lines]

    totals = "SELECT count(*), sum(input_tokens), sum(output_tokens), sum(cost) FROM calls"
    assert books.rows(totals) == [(4, 203_000, 10_150, Decimal("3.41"))]
    assert books.rows("SELECT cap FROM caps") == [(11,)]
    assert books.rows("SELECT (SELECT count(*) FROM throttles), count(*) FROM rejects") == [(1, 1)]
    assert "kept" in run("key", "list")
    assert "month" in run("budget", "list")

    Recorder(books.settings).close()
    drain(books.step, lambda: spool_partitions(books.settings.spool_dir))
    assert books.rows(totals) == [(6, 204_000, 10_200, Decimal("4.13"))]
    assert statement("2026-11") == [
        ("usage", "a", "0.72", "1.65"),
        ("usage", "a", "1.25", "0.00"),
        ("usage", "b", "0.72", "1.65"),
        ("idle", None, "0.00", "5.50"),
    ]
    assert ("correction", "b", "0.72", "0.00") in statement("2026-12")
    run("verify")
