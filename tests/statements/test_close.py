"""What `close` stops at, and what it must let pass."""

import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter_core.events.finance import Closing
from fleetmeter_warehouse.ledger.controls import Controls
from tests.support.books import call, price
from tests.support.statements import node_cost, ran, two_tenants

AT = {"ended_at": "2026-10-01T11:00:00Z"}
CLAUDE = {"provider": "anthropic", "model": "claude"}
TIMES = "2026-10-05T10:00", "2026-10-05T11:00"
ALL_GPUS = {"type": "server_gpus", "node": "gpu-1", "model": "smol", "gpus": 1, "valid_from": "2026-10-01T00:00:00Z"}
OVERHEAD = {"type": "adjustment", "entry": "rent", "month": "2026-10", "tenant": None, "amount": "5"}


@pytest.mark.parametrize(
    ("events", "named"),
    [
        ([call(**CLAUDE, **AT)], "anthropic/claude has no price, so nothing is due for 1 call of acme"),
        ([ran("c", *TIMES, node="gpu-9")], "Node gpu-9 has no cost, so nothing is due for 1 call of c"),
        ([ran("c", *TIMES), ran("d", *TIMES)], "Node gpu-1 has no cost, so nothing is due for 2 calls of c, d"),
        ([call(**AT, output_tokens=5)], "On gpu-1, no sent_at is known for 1 call of acme"),
        ([call(**AT, summed_calls=40)], "On gpu-1, no sent_at is known for 40 calls of acme"),
        ([call(**CLAUDE, **AT), price(**CLAUDE, per_second="1")], "no sent_at is known for 1 call of acme"),
        (
            [ALL_GPUS, ran("c", "2026-10-01T11:00", "2026-10-01T11:30", model="other", output_tokens=1)],
            "local/other got no GPU time",
        ),
        (
            [ran("a", "2026-10-01T11:00", "2026-10-01T11:30", output_tokens=25_000, tokens_estimated=True)],
            "20% of a's tokens (25,000) are estimates",
        ),
        ([OVERHEAD, price(per_second="0")], "none shares the overhead rent"),
    ],
)
def test_it_names_what_would_be_frozen_wrongly_and_stops(cli, events, named):
    cli.books.store(*two_tenants(), *events)
    refused = CliRunner().invoke(main, "close 2026-10")
    assert (refused.exit_code, refused.stderr.count("\n- ")) == (1, 1), refused.stderr
    assert named in refused.stderr
    said = cli("close 2026-10 --force")
    assert "is closed" in said
    assert named in said


def test_calls_that_are_due_rightly_do_not_stop_it(cli):
    cli.books.store(
        *two_tenants(),
        node_cost("2026-10-05T00:00", node="spot"),
        node_cost("2026-10-05T10:30", "2026-10-06T00:00", "2", node="spot"),
        ran("a", *TIMES, node="spot"),
        # Attempts that failed and went elsewhere, and calls that were never served.
        *(call(**AT, outcome="error", status=503, **server) for server in ({}, {"node": "gpu-9"}, CLAUDE)),
        call(**AT, outcome="error", status=429, provider="openai"),
        call(**AT, outcome="refused", provider="openai", input_tokens=9),
        # A provider's export has no times, and a local model with a price needs neither times nor a node's cost.
        *(price(**CLAUDE, per_million_output="15"), call(**CLAUDE, **AT, output_tokens=9, import_id="export")),
        *(price(model="priced", per_million_output="1"), call(**AT, model="priced", node="gpu-9", output_tokens=9)),
        ran("a", "2026-10-01T11:00", "2026-10-01T11:30", output_tokens=100, tokens_estimated=True),
    )
    assert "wrongly" not in cli("close 2026-10 --dry-run")
    assert "is closed" in cli("close 2026-10")


def test_where_all_goes_by_price_a_local_call_needs_one(cli):
    cli("billing set --local-calls price")
    cli.books.store(*two_tenants())
    assert "local/smol has no price, so nothing is due for 2 calls of a, b" in cli("close 2026-10 --dry-run")


def test_a_closing_is_decoded_whole_only_where_its_lines_are_needed(cli, monkeypatch):
    cli.books.store(*two_tenants("2026-09-01"), *two_tenants())
    cli("close 2026-09")
    cli("close 2026-10")
    whole, decode = [], Controls._decoded

    def noting(controls, kind, *only):
        events = decode(controls, kind, *only)
        whole.extend(event.month for event in events if kind is Closing)
        return events

    monkeypatch.setattr(Controls, "_decoded", noting)
    for command in ("key create --tenant a", "gpus --since 2026-09-01", "statement --month 2026-11"):
        cli(command)
    assert whole == []
    cli("statement --month 2026-09")
    assert whole == ["2026-09"]
