"""Schemathesis makes up requests, good and bad, for every route in the OpenAPI document."""

import shutil
import sys
from pathlib import Path

from tests.support.processes import fleetmeter_daemon, free_port, run

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def test_no_request_gets_a_server_error_or_an_undocumented_answer(fleet, tmp_path):
    shutil.copytree(fleet.settings.data_dir, tmp_path / "fleetmeter-data")
    port = free_port()
    document = f"http://127.0.0.1:{port}/openapi.json"
    with fleetmeter_daemon("api", "--port", port, cwd=tmp_path) as api:
        api.wait_for_url(document)
        schemathesis = Path(sys.executable).with_name("schemathesis")
        options = ("--checks", CHECKS, "--phases", "examples,fuzzing", "--max-examples", 15)
        repeatable = ("--generation-deterministic", "--suppress-health-check", "all", "--request-timeout", 120)
        run(schemathesis, "run", document, *options, *repeatable, cwd=tmp_path, timeout_s=240)
        assert "Traceback" not in api.output
