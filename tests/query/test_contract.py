"""Schemathesis makes up requests, good and bad, for every route in the OpenAPI document."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.books import Books, mint_key
from tests.support.processes import fleetmeter_daemon, free_port, run

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.timeout(600)
def test_no_request_gets_a_server_error_or_an_undocumented_answer(fleet, tmp_path):
    shutil.copytree(fleet.settings.data_dir, tmp_path / "fleetmeter-data")
    # Without a key of its own, it would create the first one and get only 401s from then on.
    key, secret = mint_key("admin")
    Books(tmp_path / "fleetmeter-data").store(key)
    port = free_port()
    document = f"http://127.0.0.1:{port}/openapi.json"
    with fleetmeter_daemon("api", "--port", port, cwd=tmp_path) as api:
        api.wait_for_url(document)
        schemathesis = Path(sys.executable).with_name("schemathesis")
        options = ("--checks", CHECKS, "--phases", "examples,fuzzing", "--max-examples", 10)
        repeatable = ("--generation-deterministic", "--suppress-health-check", "all", "--request-timeout", 120)
        admin = ("--header", f"Authorization: Bearer {secret}")
        # Alerts would be sent to whatever address it makes up.
        skipped = ("--exclude-operation-id", "add_receiver")
        # No worker stores the events that it sends, so /healthz is right to fail.
        skipped += ("--exclude-path", "/healthz")
        run(schemathesis, "run", document, *options, *repeatable, *admin, *skipped, cwd=tmp_path, timeout_s=540)
        assert "Traceback" not in api.output
