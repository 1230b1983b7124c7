import re

import msgspec
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.events.reassignments import Reassignment
from fleetmeter_core.reassignments import tenant_after
from fleetmeter_streams.reassign import tenants_restated, with_tenants
from fleetmeter_warehouse.schema import TIME
from tests.support.books import call, price, utc

TENANTS = "SELECT tenant, original_tenant, cost FROM calls ORDER BY id"


def id_in(output):
    return re.search(r"--undo (\w+)", output)[1]


def test_a_job_moves_with_its_late_calls_at_the_new_tenants_price_and_moves_back(cli):
    first = call(id="a", job="crawl", output_tokens=10**6)
    others = call(id="b", output_tokens=10**6), call(id="c", job="crawl", ended_at="2026-12-02T00:00:00Z")
    cli.books.store(price(per_million_output=1), price(per_million_output=3, tenant="ads"), first, *others)
    command = "reassign --tenant acme --job crawl --to ads --until 2026-12-02 --reason 'Wrong key'"
    output = cli(command)
    assert "Moved 1 call from acme to ads." in output
    assert "charges changed by +2.00 USD" in output
    assert "nothing changed" in cli(command)

    result = cli.books.store(first, call(id="d", job="crawl", output_tokens=10**6))
    assert (result.stored, result.repeated, result.rejects) == (1, 1, [])
    moved = [("ads", "acme", 3), ("acme", None, 1), ("acme", None, 0), ("ads", "acme", 3)]
    assert cli.books.rows(TENANTS) == moved
    cli("verify")
    cli("rebuild")
    assert cli.books.rows(TENANTS) == moved
    assert [(row["id"], row["reason"]) for row in cli.rows("reassign")] == [(id_in(output), "Wrong key")]

    assert "Moved 2 calls back." in cli(f"reassign --undo {id_in(output)}")
    assert cli.books.rows(TENANTS) == [("acme", None, cost) for cost in (1, 1, 0, 1)]
    assert "nothing changed" in cli(f"reassign --undo {id_in(output)}")
    assert cli.rows("reassign") == []


def test_a_file_that_is_imported_again_after_a_move_doubles_nothing(cli):
    cli.write("log.csv", "node,provider,model,tenant,ended_at\nn,local,smol,ml,2026-12-01T10:00:00Z\n")
    cli("import log.csv")
    cli("reassign --tenant ml --to research --reason Renamed")
    cli("import log.csv")
    assert (cli.books.rows(TENANTS), cli.books.rejects()) == ([("research", "ml", 0)], [])


def test_a_renamed_tenant_keeps_its_prices_and_its_budget_with_what_was_spent(cli):
    cli.books.store(price(per_million_output=1), price(per_million_output=2, tenant="acme"), call(output_tokens=10**6))
    cli("budget set --tenant acme --limit 5 --per total")
    assert "has taken over the prices, budgets of acme" in cli("reassign --tenant acme --to apex --reason Renamed")
    assert cli.books.rows(TENANTS) == [("apex", "acme", 2)]
    assert {row["tenant"]: float(row["spent"]) for row in cli.rows("budget list")}["apex"] == 2


def test_adjustments_follow_a_rename_and_its_undoing_but_not_a_move_of_some_calls(cli):
    def due(month):
        rows = cli.rows(f"statement --month {month}")
        return {row["tenant"]: float(row["amount_due"]) for row in rows if row["tenant"] and float(row["amount_due"])}

    cli.books.store(call())
    cli("adjust --month 2026-11 --tenant acme --amount 100 --reason Fee")
    cli("adjust --month 2026-12 --tenant acme --amount -7 --reason Outage")
    cli("close 2026-11")
    cli("reassign --tenant acme --job crawl --to ads --reason Mistake")
    cli("reassign --tenant acme --since 2026-12-30 --until 2027-01-02 --to ads --reason Mistake")
    assert due("2026-12") == {"acme": -7}
    rename = id_in(cli("reassign --tenant acme --to apex --reason Renamed"))
    assert (due("2026-11"), due("2026-12")) == ({"acme": 100}, {"acme": -100, "apex": 93})
    assert [row["tenant"] for row in cli.rows("adjust")] == ["apex", "apex"]
    cli(f"reassign --undo {rename}")
    assert due("2026-12") == {"acme": -7}


def test_gpu_time_follows_a_move_and_a_closed_month_shows_it_as_a_correction(cli):
    hour = {"sent_at": "2026-11-10T09:00:00Z", "ended_at": "2026-11-10T10:00:00Z"}
    cli.books.store(call(**hour, user="ann"), call(tenant="ads"))
    cli("node gpu-1 --per-gpu-hour 2 --from 2026-11-10T09:00 --until 2026-11-10T10:00")
    cli("close 2026-11")
    closed = cli("export --month 2026-11 --format csv")
    cli("reassign --tenant acme --user ann --to ads --reason Transferred")
    assert cli("export --month 2026-11 --format csv") == closed
    due = {
        row["tenant"]: float(row["amount_due"])
        for row in cli.rows("export --month 2026-12")
        if row["tenant"] and float(row["amount_due"])
    }
    assert due == {"acme": -2, "ads": 2}


def test_what_cannot_be_a_move_is_named(cli):
    cli.books.store(call())
    move = ("reassign", "--tenant", "acme", "--reason", "r", "--to")
    assert "another tenant" in cli.error(*move, "acme")
    assert "after since" in cli.error(*move, "ads", "--since", "2026-12-02", "--until", "2026-12-01")
    assert "--reason" in cli.error("reassign", "--tenant", "acme", "--to", "ads")
    assert "no reassignment" in cli.error("reassign", "--undo", "nonesuch")
    assert "but some are of acme" in cli("reassign --tenant Acme --to ads --reason r")


DAYS = [utc(f"2026-12-0{day}") for day in (1, 2, 3)]
CALLS = [
    {"tenant": tenant, "job": job, "user": user, "key_id": None, "ended_at": day}
    for tenant in "abc"
    for job in ("j", None)
    for user in ("u", "v")
    for day in DAYS
]
SCHEMA = pa.schema(
    dict.fromkeys(("tenant", "original_tenant", "job", "user", "key_id"), pa.string()) | {"ended_at": TIME}
)
moves = st.builds(
    lambda tenants, **fields: Reassignment(tenant=tenants[0], to=tenants[1], **fields),
    st.permutations("abc"),
    job=st.sampled_from([None, "j"]),
    user=st.sampled_from([None, "u"]),
    since=st.sampled_from([None, DAYS[1]]),
    until=st.sampled_from([None, DAYS[2]]),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.none() | moves, st.integers(0, 9)), max_size=8))
def test_after_any_moves_and_undos_stored_calls_are_where_a_late_one_would_go(steps):
    calls, standing = pa.Table.from_pylist(CALLS, SCHEMA), []
    for move, place in steps:
        before = list(standing)
        if move:
            standing.insert(place, move)
        elif standing:
            del standing[place % len(standing)]
        calls = with_tenants(calls, tenants_restated(calls, before, standing))
    due = [
        tenant_after(standing, row["tenant"], row["ended_at"], job=row["job"], user=row["user"], key_id=None)
        for row in CALLS
    ]
    assert calls["tenant"].to_pylist() == due
    assert calls["original_tenant"].to_pylist() == [
        None if row["tenant"] == now else row["tenant"] for row, now in zip(CALLS, due, strict=True)
    ]


def test_a_call_whose_user_was_erased_stays_where_it_was_moved_to():
    by_user, other = Reassignment(tenant="a", to="b", user="u"), Reassignment(tenant="c", to="a")
    calls = pa.Table.from_pylist([{"tenant": "b", "original_tenant": "a", "ended_at": DAYS[0]}], SCHEMA)
    assert tenants_restated(calls, [by_user, other], [by_user]).to_pylist() == ["b"]
    renamed = msgspec.structs.replace(other, tenant="b", to="d")
    assert tenants_restated(calls, [by_user], [by_user, renamed]).to_pylist() == ["d"]
