import json
from datetime import timedelta
from decimal import Decimal
from itertools import permutations

import msgspec
import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from fleetmeter_core.events.traffic import Call
from fleetmeter_core.price_book import PriceBook, Scope
from fleetmeter_core.price_changes import PriceChange, records_for
from fleetmeter_producers.imports.list_prices import NotListed, list_prices
from tests.support.books import call, utc

SMOL = Scope("local", "smol")
NOW = utc("2027-01-01")
MODEL = ("provider", "model", "local", "smol")
SONNET = {"provider": "anthropic", "model": "claude-sonnet-4-5"}


def december(day):
    return utc(f"2026-12-{day:02}")


def change(day, scope=SMOL, **stated):
    values = {name: Decimal(value) if name.startswith("per_") else value for name, value in stated.items()}
    return PriceChange(scope, december(day), values)


def book_after(*changes):
    """As if each change were a command of its own."""
    prices = []
    for one in changes:
        set_at = NOW + timedelta(seconds=len(prices))
        prices += [
            msgspec.structs.replace(price, set_at=set_at) for price in records_for([one], PriceBook(prices), NOW)
        ]
    return PriceBook(prices)


def test_the_price_of_each_day_does_not_depend_on_the_order_of_the_commands():
    changes = (
        change(1, per_million_input=5, per_million_output=25),
        change(10, per_million_input=3),
        change(15, capabilities=("tools",)),
        change(20, per_million_input=5),
    )
    for order in permutations(changes):
        prices = [book_after(*order).price_at(SMOL, december(day)) for day in (2, 11, 16, 21)]
        assert [(p.per_million_input, p.per_million_output) for p in prices] == [(5, 25), (3, 25), (3, 25), (5, 25)]


def test_a_narrower_scope_starts_from_the_wider_price_only_if_it_sets_a_rate():
    acme, globex = SMOL._replace(tenant="acme"), SMOL._replace(tenant="globex")
    book = book_after(
        change(1, per_million_input=5, per_million_output=25),
        change(2, acme, per_million_input=1),
        change(2, globex, context_window=8000),
        change(3, per_million_output=30),
    )
    rates = [(p.per_million_input, p.per_million_output) for p in (book.price_at(s, NOW) for s in (acme, globex))]
    assert rates == [(1, 25), (5, 30)]


def test_a_back_dated_description_moves_no_price():
    assert book_after(change(10, per_second=1), change(1, context_window=8000)).price_at(SMOL, december(5)) is None


def test_a_price_from_now_leaves_earlier_calls_alone_until_it_is_back_dated(cli):
    cli.books.store(*(call(sent_at="2026-12-01T09:59:57.5Z") for _ in range(2)), call(model="other"))
    output = cli.run(*MODEL, "--capabilities", "tools", "--context-window", "128k", "--per-second", "0.0004")
    assert "leaves 2 earlier calls alone. To back-date it, repeat it with --from 2026-12-01." in output
    assert "nothing changed" in cli.run(*MODEL, "--per-second", "0.0004")
    assert "Re-priced 2 calls. Charges changed by +0.002 USD." in cli.run(*MODEL, "--from", "2026-12-01")
    output = cli.run(*MODEL, "--per-second", "0.0001", "--from", "2026-12-01")
    assert "when another price takes over" in output
    assert "Re-priced 2 calls. Charges changed by -0.0015 USD." in output
    [row] = json.loads(cli.run("prices", "list", "--at", "now", "--format", "json"))
    assert (Decimal(row["per_second"]), row["context_window"], row["capabilities"]) == (
        Decimal("0.0004"),
        128000,
        "tools",
    )


def test_cache_writes_and_tiers(cli):
    cli.books.store(call(input_tokens=159_223, cache_write_tokens=159_217, output_tokens=2_745))
    rates = ("--per-million-input", "5", "--per-million-cache-write", "6.25", "--per-million-output", "25")
    assert "+1.06376125 USD" in cli.run(*MODEL, *rates, "--from", "2026-12-01")
    tier = (*MODEL, "--from", "2026-12-01", "--above-input-tokens", "100k", "--per-million-output")
    assert "+0.068625 USD" in cli.run(*tier, "50")
    assert "-0.068625 USD" in cli.run(*tier, "none")


def test_a_name_that_nearly_matches_is_pointed_out(cli):
    cli.books.store(call())
    assert "but some are of local/smol" in cli.run("provider", "model", "local", "Smol", "--per-second", "1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--per-second", "-1"), "--per-second must be 0 or more"),
        (("--per-second", "NaN"), "--per-second must be 0 or more"),
        (("--per-second", "0,4"), "not an amount"),
        (("--per-second", "1e-13"), "at most 12 decimal places"),
        (("--context-window", "big"), "not a number of tokens"),
        (("--from", "yesterday"), "is not a date"),
        (("--tenant", "", "--per-second", "1"), "tenant"),
        (("--above-input-tokens", "1k", "--per-second", "1"), "needs a rate for tokens"),
    ],
)
def test_a_wrong_option_is_named(cli, arguments, cause):
    assert cause in cli.error(*MODEL, *arguments)


SHEET = """\
Prices for 2026;;;
Provider;Model;Tenant;Effective date;Above input tokens;Input per 1M;Output per 1M
local;smol;;01.12.2026;;$1,250;$2,5
local;smol;;01.12.2026;200k;$4;
local;smol;=1+1;01.12.2026;;$1;$0
"""


def test_a_price_list_is_imported_once_and_reads_back_from_its_listing(cli):
    tokens = {"input_tokens": 1_000_000, "output_tokens": 1_000_000}
    cli.books.store(
        call(tenant="globex", **tokens), call(tenant="=1+1", **tokens), call(tenant="x", input_tokens=200_000)
    )
    cli.write("prices.csv", SHEET)
    assert "dry run" in cli.run("prices", "import", "prices.csv", "--dry-run")
    assert "Re-priced 3 calls" in cli.run("prices", "import", "prices.csv")
    assert cli.books.rows("SELECT cost FROM calls ORDER BY tenant") == [(1,), (Decimal("6.5"),), (Decimal("0.25"),)]
    assert "nothing changed" in cli.run("prices", "import", "prices.csv")

    cli.write("listed.csv", cli.run("prices", "list", "--format", "csv"))
    cli.run("prices", "import", "listed.csv", "--data", "other")
    assert cli.run("prices", "list", "--data", "other") == cli.run("prices", "list")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("local;big;;01.12.2026;;€1;2", "line 6: per_million_input: '€1' is not a number (amounts are in USD)"),
        ("local;big;;01.12.2026;;-1;2", "line 6: per_million_input must be 0 or more"),
        ("local;smol;;01.12.2026;;9;9", "lines 3 and 6 give two prices"),
        ("local;big;;01.12.2026;1k;9;9", "big needs a price for short prompts"),
    ],
)
def test_one_wrong_row_stops_the_whole_list(cli, row, cause):
    cli.write("prices.csv", SHEET + row)
    assert cause in cli.error("prices", "import", "prices.csv")
    assert cli.books.rows("SELECT type FROM audit") == [("billing",)]


def test_adopting_list_prices_fills_gaps_and_changes_no_call_that_has_a_price(cli):
    tokens = {"input_tokens": 300_000, "cached_tokens": 100_000, "output_tokens": 1_000}
    own = call(**SONNET, **tokens, ended_at="2026-12-20T10:00:00Z")
    cli.books.store(call(**SONNET, **tokens), own, call(provider="anthropic", model="nonesuch"))
    cli.run("provider", "model", *SONNET.values(), "--per-million-input", "1", "--from", "2026-12-15")
    output = cli.run("prices", "adopt")
    assert "Re-priced 1 call." in output
    assert "anthropic/nonesuch stays without a price" in output
    usage = Usage(input_tokens=300_000, cache_read_tokens=100_000, output_tokens=1_000)
    listed = calc_price(usage, SONNET["model"], provider_id="anthropic", genai_request_timestamp=december(1))
    costs = cli.books.rows("SELECT cost FROM calls WHERE cost IS NOT NULL ORDER BY ended_at")
    assert costs == [(listed.total_price,), (Decimal("0.3"),)]
    assert "has no list price" in cli.error("prices", "adopt", "anthropic", "nonesuch")


def test_list_prices_are_not_taken_for_another_currency(cli):
    cli.write("fleetmeter.toml", '[billing]\ncurrency = "EUR"\n')
    assert "the books are in EUR" in cli.error("prices", "adopt")


@pytest.mark.parametrize("provider", ["anthropic", "openai", "google"])
def test_adopted_prices_charge_what_the_package_itself_works_out(provider):
    compared = 0
    for model in get_snapshot().find_provider(None, provider, None).models:
        try:
            listed = list_prices(Scope(provider, model.id), provider, utc("2025-01-01"), NOW)
        except NotListed:
            continue
        if "requests_kcount" in listed.left_out:
            continue
        book = PriceBook(records_for(listed.changes, PriceBook([]), NOW))
        for ended_at in (one.valid_from + timedelta(hours=1) for one in listed.changes):
            for prompt in (50_000, 200_000, 900_000):
                tokens = {"input_tokens": prompt, "cache_write_tokens": 7_000, "output_tokens": 1_234}
                ours = Call(
                    id="c",
                    node="n",
                    tenant="t",
                    provider=provider,
                    model=model.id,
                    ended_at=ended_at,
                    cached_tokens=11_000,
                    **tokens,
                )
                theirs = calc_price(
                    Usage(cache_read_tokens=11_000, **tokens),
                    model.id,
                    provider_id=provider,
                    genai_request_timestamp=ended_at,
                )
                assert abs(book.cost_of(ours) - theirs.total_price) < Decimal("1e-11"), model.id
                compared += 1
    assert compared > 50
