import pytest

from fleetmeter_streams.gpu_split import refresh_split
from fleetmeter_streams.verify import differences
from tests.support.books import call, price

MOVE = {"type": "reassignment", "tenant": "acme"}


@pytest.mark.parametrize(
    ("change", "is_carried"),
    [
        pytest.param(price(per_million_output=1), True, id="a price"),
        pytest.param(MOVE | {"to": "apex"}, True, id="a rename"),
        pytest.param(MOVE | {"to": "globex"}, False, id="a merger"),
        pytest.param(MOVE | {"to": "apex", "job": "0"}, False, id="a part of a tenant"),
    ],
)
def test_a_change_that_leaves_the_shares_alone_needs_no_new_split(books, change, is_carried):
    books.store({"type": "node_cost", "node": "gpu-1", "per_gpu_hour": 4, "valid_from": "2026-12-01T00:00:00Z"})
    # One file for each tenant, so that a merger rewrites only one of them.
    for late, tenant in enumerate(("acme", "globex")):
        times = [
            {"sent_at": f"2026-12-01T10:0{n}:{late}0Z", "ended_at": f"2026-12-01T10:0{n + 1}:05Z"} for n in range(4)
        ]
        books.store(
            *(
                call(tenant=tenant, job=str(n), input_tokens=9, output_tokens=99 * n + 1, **at)
                for n, at in enumerate(times)
            )
        )
    assert refresh_split(books.ledger, at_once=True)
    books.store(change)
    assert refresh_split(books.ledger, at_once=True) is not is_carried
    assert len(books.snapshot().files("gpu_split")) == 1
    assert list(differences(books.snapshot())) == []
