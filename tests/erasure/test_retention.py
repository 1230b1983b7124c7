"""Retention is judged against a ledger that got the same events and kept them all."""

import random
import shutil
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleetmeter_core.budgets import Account
from fleetmeter_streams.dropped import dropped_rows
from fleetmeter_streams.rebuild import rebuild
from fleetmeter_streams.retention import Retention
from fleetmeter_streams.verify import differences
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.alert_evidence import SpendHistory
from fleetmeter_warehouse.reports.occupancy import occupancy
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.speed import speed
from fleetmeter_warehouse.reports.spend import Spend
from fleetmeter_warehouse.reports.statements.gpu_cost import gpu_work
from fleetmeter_warehouse.schema import TIME
from tests.gateways.senders import litellm_entry, observed, reply_id, sdk_span, vllm_span
from tests.support.books import Books, call, mint_key, price, timing, utc
from tests.support.statements import close, exported, node_cost, ran, reader_of, rows_of, with_billing

NOW = datetime.now(UTC)
MONTHS_AFTER_OCTOBER = (NOW.year - 2026) * 12 + NOW.month - 11
BY = "tenant,node,upstream,provider,model,outcome,cost_center"
OCTOBER = "--since 2026-10-01 --until 2026-11-01"


def sum_up(books):
    retention = Retention(books.ledger, 0)
    while retention.work():
        pass
    books.step.publish()


def reported(books, report, by):
    with reader_of(books) as reader:
        return report(reader, Selection(), by).to_pylist()


def slot_days(books):
    with reader_of(books) as reader:
        days = Selection(TimeRange(utc("2026-09-01T00:00"), utc("2026-12-01T00:00"), books.snapshot().billing.zone))
        return sum(occupancy(reader, days, "day")["slots_in_use"].to_pylist())


def traffic(count):
    """From the last hours of September, which stays open, to the first of November, with all that bears on a bill."""
    dice, events = random.Random(7), []
    for _ in range(count):
        start = utc(dice.choice(["2026-09-30T17:00", "2026-10-31T16:00"])) + timedelta(seconds=dice.random() * 36_000)
        end = start + timedelta(seconds=dice.random() * 400)
        fields = {
            "tenant": dice.choice(["acme", "beta"]),
            "job": dice.choice(["crawl", "chat"]),
            "user": f"user-{dice.randrange(20)}",
            "tags": {"env": "prod"},
            "outcome": dice.choice(["ok"] * 20 + ["error", "refused"]),
            "sent_at": start if dice.random() < 0.97 else None,
            "ended_at": end,
            "input_tokens": dice.randrange(100, 2_000) if dice.random() < 0.97 else None,
            "cached_tokens": dice.randrange(100),
            "output_tokens": dice.randrange(300),
        }
        fields |= dice.choice(
            [
                {"node": "gpu-1", "upstream": "llama"},
                {"node": "gpu-2", "model": "unpriced"},
                {"provider": "cloud", "model": "big", "quantities": {"web_searches": dice.randrange(3)}},
                {"provider": "cloud", "model": "routed", "reported_cost": dice.choice(["0.0123", None])},
            ]
        )
        events += [one := call(**fields), timing(one, decode_tps=dice.uniform(10, 90), queued_ms=dice.random())]
    return events


TIERS = [
    {"above_input_tokens": 1_000, "per_million_input": "7.1234567"},
    {"hours": "Sat 21:10-23:00", "multiplier": "0.5"},
]
CLOUD = {"provider": "cloud", "model": "big", "other_rates": {"per_thousand_web_searches": 10}, "tiers": TIERS}
RULES = [
    price(per_second="0.000123456789", per_million_output=3),
    price(per_million_input="1.7654321", per_million_output=9, **CLOUD),
    price(per_million_input=2, per_million_output=11, valid_from="2026-10-31T17:03:07Z", **CLOUD),
    node_cost("2026-09-01T00:00", "2026-11-03T00:00"),
    node_cost("2026-09-01T00:00", "2026-10-31T17:07", node="gpu-2", gpus=2),
    node_cost("2026-10-31T17:37", "2026-11-03T00:00", "1.10", node="gpu-2"),
    {"type": "markup", "tenant": "beta", "percent": 10, "valid_from": "2026-10-31T16:41:00Z"},
    {"type": "cost_center", "tenant": "acme", "cost_center": "lab", "valid_from": "2026-10-01T01:11:00Z"},
    {"type": "budget", "tenant": "beta", "user": "user-3", "limit": 5},
    {"type": "budget", "tenant": "beta", "job": "chat", "limit": 5},
    {"type": "reassignment", "tenant": "acme", "job": "crawl", "to": "gamma"},
]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"])
def test_the_books_are_those_of_a_ledger_that_kept_everything(cli, tmp_path, zone):
    books, events = with_billing(cli.books, timezone=zone), traffic(3_000)
    books.store(*RULES, *events)
    close(books, "2026-10")
    shutil.copytree(books.settings.data_dir, tmp_path / "whole")
    whole, accounts = Books(tmp_path / "whole"), {Account("beta", "user", "user-3"), Account("beta", "job", "chat")}

    def figures(each):
        options = f"--data {each.settings.data} --tz {zone} --since 2026-09-01 --until 2026-12-01"
        reports = [f"usage --by {by} --bucket day" for by in (BY, "tenant,model", "tenant,job")] + [
            f"gpus --by day,{BY}"
        ]
        return (
            [cli.rows(f"{report} {options}") for report in reports],
            [exported(each, "2026-10", *how) for how in (["csv"], ["focus"], ["csv", "share", None, ["node"]])],
            exported(each, "2026-11"),
            Spend().totals(each.snapshot(), accounts),
        )

    before = figures(whole)
    sum_up(books)
    assert figures(books) == before
    assert b"2026-10" not in before[2]
    for report, by in ((speed, ["node", "model", "outcome"]), (gpu_work, ["node", "tenant"])):
        assert reported(books, report, by) == [pytest.approx(row) for row in reported(whole, report, by)] != []
    assert slot_days(books) == pytest.approx(slot_days(whole))
    last_day = "FROM calls WHERE ended_at::DATE = '2026-10-31'"
    if zone == "UTC":
        [(rows, singles, users)] = books.rows(f"SELECT count(*), count(sent_at), count(DISTINCT user) {last_day}")
        assert (rows < whole.value(f"SELECT count(*) {last_day}") * 0.6, singles, users) == (True, 0, 1)
    assert books.value("SELECT count(summed_calls) FROM calls")

    list(rebuild(books.ledger))
    books.step.settle()
    resent = books.store(*events)
    assert (resent.stored, resent.repeated, resent.rejects) == (0, 3_000, [])
    assert (figures(books), Retention(books.ledger, 0).work()) == (before, False)
    assert "right: 3,000 calls" in cli("verify")


@pytest.fixture
def summed(books, calls):
    books.store(*calls)
    close(books, "2026-10")
    sum_up(books)
    return books


@pytest.mark.parametrize(
    ("months", "closed", "singles"),
    [(None, True, 6), (0, False, 6), (MONTHS_AFTER_OCTOBER + 1, True, 6), (MONTHS_AFTER_OCTOBER, True, 2)],
    ids=["off by default", "open", "too young", "old and closed"],
)
@pytest.mark.catalog
def test_only_a_month_that_is_closed_and_old_loses_its_calls(books, calls, cli, months, closed, singles):
    books.store(*calls)
    if closed:
        close(books, "2026-10")
    cli.write("fleetmeter.toml", "" if months is None else f"[ledger]\ndetail_months = {months}\n")
    cli("worker --drain")
    detail = "SELECT count(sent_at), count(user), count(key_id), count(tags), count(fingerprint) FROM calls"
    assert books.rows(detail) == [(singles,) * 5]
    # The calls ran for 80 minutes, at 4.40 an hour.
    assert cli.rows("sql 'SELECT round(sum(cost), 2)::DOUBLE AS cost FROM gpu_cost WHERE tenant NOTNULL'") == [
        {"cost": 5.87}
    ]


def test_a_keys_budget_goes_on_counting_the_key_that_replaced_it(books):
    old, _ = mint_key("tenant", tenant="acme")
    new, _ = mint_key("tenant", tenant="acme", replaces=old.id)
    spent = [call(ended_at="2026-10-05T10:00:00Z", key_id=key.id, output_tokens=10**6) for key in (old, new)]
    books.store(old, new, {"type": "budget", "tenant": "acme", "key_id": old.id, "limit": 9}, *spent)
    close(books, "2026-10")
    sum_up(books)
    assert set(Spend().totals(books.snapshot(), {Account("acme", "key_id", old.id)}).values()) == {6 * 10**12}


def test_a_late_call_is_a_correction_once(summed):
    late = ran("beta", "2026-10-01T10:10", "2026-10-01T10:40", output_tokens=500_000)
    for stored in (1, 0):
        assert summed.store(late).stored == stored
        sum_up(summed)
        summed.step.settle()
        [line] = [row for row in rows_of(summed, "2026-11") if "2026-10" in row.values()]
        assert (line["tenant"], line["calls"], line["amount_due"]) == ("beta", "1", "1.50")
    assert (summed.value("SELECT count(sent_at) FROM calls"), list(differences(summed.snapshot()))) == (2, [])


def test_an_import_is_not_counted_again_and_cannot_be_undone(books, cli):
    cli.write(
        "log.csv",
        "id,ended_at,model,tenant,output_tokens\n"
        + "".join(f"r{n},2026-10-05T10:0{n}:00Z,smol,acme,9\n" for n in range(5)),
    )
    importing = "import log.csv --set node=gpu-1 --set provider=local"
    cli(importing)
    close(books, "2026-10")
    sum_up(books)
    cli(importing)
    assert books.rows("SELECT summed_calls, output_tokens FROM calls") == [(5, 45)]
    assert "retention has summed up" in cli.error("import", "--undo", "log.csv")


# Each with words from its refusal, or None if it changes no sum.
CHANGES = [
    (price(per_million_output=4), "single calls of 2026-10"),
    (price(per_million_output=4, tenant="beta", valid_from="2026-10-31T00:00:00Z"), "start at 2026-11-01T00:00Z"),
    ({"type": "exchange_rate", "currency": "EUR", "rate": 1, "valid_from": "2026-01-01T00:00:00Z"}, "single calls"),
    ({"type": "reassignment", "tenant": "acme", "to": "gamma"}, "single calls"),
    ({"type": "billing", "currency": "USD", "timezone": "Asia/Tokyo", "issuer": "us"}, "single calls"),
    (node_cost("2026-10-01T10:15"), "only the sums of 2026-10-01"),
    ({"type": "markup", "tenant": "acme", "percent": 5, "valid_from": "2026-10-01T10:15:00Z"}, "Give a midnight"),
    (price(per_million_output=4, model="other"), None),
    (price(per_million_output=4, valid_from="2026-11-01T00:00:00Z"), None),
    ({"type": "reassignment", "tenant": "acme", "to": "gamma", "since": "2026-11-01T00:00:00Z"}, None),
]


def test_a_change_that_needs_the_single_calls_is_refused(summed):
    for change, cause in CHANGES:
        result = summed.store(change)
        found = [cause in reject.reason for reject in result.rejects], result.stored
        assert found == (([True], 0) if cause else ([], 1)), change
    assert b"2026-10" not in exported(summed, "2026-11")


def test_a_later_node_cost_or_markup_corrects_the_month_as_if_the_calls_were_there(tmp_path, calls):
    both = Books(tmp_path / "summed"), Books(tmp_path / "whole")
    for each in both:
        each.store(*calls)
        close(each, "2026-10")
    sum_up(both[0])
    markup = {"type": "markup", "tenant": "beta", "percent": 10, "valid_from": "2026-10-31T00:00:00Z"}
    for each in both:
        assert each.store(node_cost("2026-10-01T00:00", "2026-11-01T00:00"), markup).stored == 2
    assert exported(both[0], "2026-11") == exported(both[1], "2026-11")
    assert b"2026-10" in exported(both[0], "2026-11")


def test_reports_give_no_figure_that_takes_the_single_calls(books, calls, cli):
    sample = {"type": "gpu_sample", "node": "gpu-1", "gpu": "0", "utilization": 1, "energy_joules": 3_600_000}
    sample |= {"started_at": "2026-10-01T10:00:00Z", "ended_at": "2026-10-01T10:01:00Z"}
    books.store(*calls, timing(calls[0], decode_tps=40), sample)
    close(books, "2026-10")
    sum_up(books)
    for report in ("usage --bucket hour --since 2026-10-01 --until 2026-10-02", "gpus --since 2026-10-01T10:15"):
        assert "only the sums of 2026-10-01" in cli.error(*report.split())
    assert [row["decode_tps_mean"] for row in reported(books, speed, ["model"])] == [40]
    assert [row["decode_tps_mean"] for row in reported(books, speed, ["tenant"])] == [None, None]
    assert [(row["kwh"], row["unmetered_gpu_seconds"]) for row in cli.rows(f"gpus {OCTOBER}")] == [(1, None)]


def test_alerts_look_for_spikes_only_after_the_summed_days(summed):
    with reader_of(summed) as reader:
        assert [SpendHistory().spikes(reader, utc(f"2026-11-0{day}T10:00")) for day in (1, 5)] == [[], []]


def test_a_call_that_was_seen_on_both_sides_of_the_months_end_stays_one(tmp_path):
    books, midnight_s = Books(tmp_path), -12 * 3600
    before, after = ({"start": midnight_s + at - 2, "end": midnight_s + at} for at in (-1, 1))
    books.store(*observed(vllm_span(reply_id(1), **before), sdk_span(reply_id(1), **after)))
    close(books, "2026-11")
    sum_up(books)
    [reject] = books.store(*observed(litellm_entry(reply_id(1), **after))).rejects
    assert ("retention" in reject.reason, list(differences(books.snapshot()))) == (True, [])
    list(rebuild(books.ledger))
    assert (books.rows("SELECT summed_calls FROM calls"), books.value("SELECT count(*) FROM observations")) == (
        [(1,)],
        1,
    )


def test_a_kill_or_a_rival_at_each_commit_leaves_whole_books(books, calls, monkeypatch):
    books.store(*calls)
    close(books, "2026-10")
    november, commit = exported(books, "2026-11"), Ledger.commit

    def die(*arguments):
        raise KeyboardInterrupt

    def come_second(*arguments):
        monkeypatch.setattr(Ledger, "commit", commit)
        assert Retention(Ledger(books.settings), 0).work()
        commit(*arguments)

    for _ in ("10-01", "10-30", "10-31"):
        monkeypatch.setattr(Ledger, "commit", die)
        with pytest.raises(KeyboardInterrupt):
            Retention(books.ledger, 0).work()
        monkeypatch.setattr(Ledger, "commit", come_second)
        assert Retention(books.ledger, 0).work()
        assert (exported(books, "2026-11"), list(differences(books.snapshot()))) == (november, [])
    assert not Retention(books.ledger, 0).work()


def test_a_backup_has_the_sums_and_knows_their_calls(summed, calls, cli, tmp_path):
    assert "6 calls" in cli("backup backup")
    copy = Books(tmp_path / "backup")
    assert (copy.store(*calls).repeated, exported(copy, "2026-11")) == (6, exported(summed, "2026-11"))


def test_the_hash_of_an_identity_never_changes():
    """Ledgers hold these. The value is `printf '1000000 5 gpu-1c1' | b2sum -l 48`."""
    one = pa.table({"node": ["gpu-1"], "id": ["c1"], "ended_at": pa.array([1_000_000], TIME)})
    assert dropped_rows(one)[0].to_pylist() == [0x025A9386F6E8]


def test_verify_finds_a_sum_that_was_changed(summed):
    path = summed.settings.data_dir / "ledger" / summed.snapshot().files("call")[0].path
    rows = pq.ParquetFile(path).read()
    pq.write_table(rows.take([0] * len(rows)), path)
    assert any("differs from the sums" in found for found in differences(summed.snapshot()))
