"""Taking detail away changes nothing that is owed."""

from decimal import Decimal

import pytest

from fleetmeter_streams.verify import differences
from tests.support.statements import columns, exported, rows_of


@pytest.mark.parametrize("command", ["forget --user bob", "worker --drain"], ids=["erasure", "retention"])
def test_a_month_with_markups_cost_centres_and_a_reassignment_stays_the_same(books, calls, cli, command):
    books.store(*calls, *(call | {"id": f"{call['id']}-own", "model": "unpriced", "job": "own"} for call in calls))
    cli("tenant acme --markup 10 --from 2026-10-15")
    cli("tenant acme --cost-center research --from 2026-10-01")
    cli("tenant acme --cost-center product --from 2026-10-20")
    cli("tenant gamma --markup -25 --from 2026-10-01")
    cli("reassign --tenant beta --to gamma --user bob --job own --since 2026-10-15 --reason moved")
    cli("close 2026-10 --force")
    marked_up = (row for row in rows_of(books, "2026-10") if Decimal(row["markup"]))
    assert set(columns(marked_up, "tenant", "cost_center")) == {("acme", "product"), ("gamma", "")}

    def owed():
        statements = [exported(books, month, kind) for month in ("2026-10", "2026-11") for kind in ("csv", "focus")]
        usage = cli.rows("usage --by cost_center,tenant,model --since 2026-10-01 --until 2026-12-01")
        return statements, [(row["cost_center"], row["tenant"], row["calls"], row["cost"]) for row in usage]

    before, named = owed(), "SELECT count(*) FROM calls WHERE user = 'bob' AND ended_at < '2026-11-01'"
    assert books.value(named) == 4
    cli.write("fleetmeter.toml", "[ledger]\ndetail_months = 0\n" * command.startswith("worker"))
    cli(command)
    assert books.value(named) == 0
    assert owed() == before
    assert list(differences(books.snapshot())) == []
