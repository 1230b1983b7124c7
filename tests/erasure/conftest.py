import pytest

from tests.support.books import Books, price
from tests.support.statements import node_cost, ran


@pytest.fixture
def calls():
    """Of two users, across the end of October."""
    times = [("10-01T10:00", "10-01T10:30"), ("10-30T23:50", "10-31T00:10"), ("10-31T23:50", "11-01T00:20")]
    return [
        ran(tenant, f"2026-{since}", f"2026-{until}", output_tokens=tokens, job="crawl", user=user, fingerprint="f1")
        | {"key_id": f"fm_{tenant}", "tags": {"owner": user, "env": "prod"}}
        for since, until in times
        for tenant, user, tokens in (("acme", "zoë@example.com", 1_000), ("beta", "bob", 7_000))
    ]


@pytest.fixture
def books(tmp_path):
    """The same folder that `cli` works in."""
    books = Books(tmp_path / "fleetmeter-data")
    books.store(price(per_million_output=3), node_cost("2026-10-01T00:00", "2026-11-02T00:00"))
    return books
