"""Schemathesis makes up requests, good and bad, for every route in the OpenAPI document."""

import os
import shutil

import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from fleetmeter_api.app import create_app
from fleetmeter_core.keys import mint_key
from tests.support.books import Books

EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 12))
KEY, SECRET = mint_key("admin")


@pytest.fixture(scope="module")
def document(fleet, tmp_path_factory):
    books = Books(shutil.copytree(fleet.settings.data_dir, tmp_path_factory.mktemp("contract") / "data"))
    books.store(KEY)
    return schemathesis.openapi.from_asgi("/openapi.json", create_app(books.settings))


schema = schemathesis.pytest.from_fixture("document")


@schema.parametrize()
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
def test_no_request_gets_a_server_error_or_an_undocumented_answer(case):
    answer = case.call(headers={"Authorization": f"Bearer {SECRET}"})
    assert answer.status_code != 401
    case.validate_response(answer, checks=[not_a_server_error, content_type_conformance, response_schema_conformance])
