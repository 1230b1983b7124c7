import json
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import permutations, product

import msgspec
import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from fleetmeter_core.events.traffic import Call
from fleetmeter_core.price_book import PriceBook, Scope
from fleetmeter_core.price_changes import PriceChange, records_for
from fleetmeter_core.tariff import Circumstances, from_picos
from fleetmeter_producers.imports.list_prices import ListedModel, NotListed
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.statements.charges import charge_rows, charge_sums
from fleetmeter_warehouse.reports.statements.terms import TermsBook
from tests.support.books import call, price, utc

SMOL = Scope("local", "smol")
NOW = utc("2027-01-01")
MODEL = ("provider", "model", "local", "smol")
GPT_5 = {"provider": "openai", "model": "gpt-5"}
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


def test_a_narrower_price_follows_the_wider_one_for_the_rates_that_it_does_not_set():
    acme, globex = SMOL._replace(tenant="acme"), SMOL._replace(tenant="globex")
    changes = (
        change(1, per_million_input=5, per_million_output=25),
        change(2, acme, per_million_input=1),
        change(2, globex, context_window=8000),
        change(3, per_million_output=30),
    )
    for order in permutations(changes):
        tariffs = [book_after(*order).tariff(scope, Circumstances(NOW)) for scope in (acme, globex)]
        rates = [[from_picos(tariff.rate(f"{side}_tokens")) for side in ("input", "output")] for tariff in tariffs]
        assert rates == [[1, 30], [5, 30]]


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
    assert "+1.06 USD" in cli.run(*MODEL, *rates, "--from", "2026-12-01")
    assert cli.books.value("SELECT cost FROM calls") == Decimal("1.06376125")
    tier = (*MODEL, "--from", "2026-12-01", "--above-input-tokens", "100k", "--per-million-output")
    assert "+0.07 USD" in cli.run(*tier, "50")
    assert cli.books.value("SELECT cost FROM calls") == Decimal("1.13238625")
    assert "-0.07 USD" in cli.run(*tier, "none")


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
    assert cli.books.rows("SELECT cost FROM calls ORDER BY tenant") == [(4,), (Decimal("6.5"),), (Decimal("0.25"),)]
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
        ("Local;big;;01.12.2026;;9;9", "the provider 'Local' is written 'local' in an earlier line"),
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
    cli.run(
        "provider",
        "model",
        *SONNET.values(),
        "--per-million-input",
        "1",
        "--per-million-output",
        "0",
        "--from",
        "2026-12-15",
    )
    output = cli.run("prices", "adopt")
    assert "Re-priced 1 call." in output
    assert "anthropic/nonesuch stays without a price" in output
    usage = Usage(input_tokens=300_000, cache_read_tokens=100_000, output_tokens=1_000)
    listed = calc_price(usage, SONNET["model"], provider_id="anthropic", genai_request_timestamp=december(1))
    costs = cli.books.rows("SELECT cost FROM calls WHERE cost IS NOT NULL ORDER BY ended_at")
    assert costs == [(listed.total_price,), (Decimal("0.3"),)]
    assert "has no list price" in cli.error("prices", "adopt", "anthropic", "nonesuch")


def test_a_tenants_input_rate_follows_a_list_price_that_is_adopted_later(cli):
    cli.books.store(call(**GPT_5, input_tokens=10**6, output_tokens=10**6))
    cli("provider model openai gpt-5 --tenant acme --per-million-input 1 --from 2026-12-01")
    assert cli.books.value("SELECT cost FROM calls") is None
    cli("prices adopt")
    assert cli.books.value("SELECT cost FROM calls") == 11
    assert "No call lacks a price" in cli("prices adopt")


AUDIO = {"input_audio_tokens": 10_000, "output_audio_tokens": 10_000}
ADVICE = {"advisor_input_tokens": 2_000, "advisor_output_tokens": 1_000}
DEEPSEEK = {"provider": "deepseek", "model": "deepseek-flash", "input_tokens": 10**6, "output_tokens": 10**6}
BILLS = {
    "priority": (GPT_5 | {"input_tokens": 100_000, "output_tokens": 10_000, "service_tier": "priority"}, "0.45"),
    "default": (GPT_5 | {"input_tokens": 100_000, "output_tokens": 10_000, "service_tier": "default"}, "0.225"),
    "batch": (GPT_5 | {"input_tokens": 100_000, "output_tokens": 10_000, "service_tier": "batch"}, "0.1125"),
    "fast": (SONNET | {"model": "claude-opus-4-8", "output_tokens": 1_000, "service_tier": "fast"}, "0.05"),
    "an hour's cache": (
        SONNET | {"input_tokens": 10**5, "cache_write_tokens": 10**5, "quantities": {"cache_write_1h_tokens": 10**5}},
        "0.6",
    ),
    "searches": (SONNET | {"input_tokens": 1_000, "output_tokens": 200, "quantities": {"web_searches": 5}}, "0.056"),
    "audio": (
        GPT_5 | {"model": "gpt-audio", "input_tokens": 10_000, "output_tokens": 10_000, "quantities": AUDIO},
        "0.96",
    ),
    "whisper": (GPT_5 | {"model": "whisper-1", "quantities": {"audio_seconds": 60}}, "0.006"),
    "uncounted": (GPT_5 | {"model": "whisper-1"}, None),
    "advisor": (SONNET | {"output_tokens": 1_000, "advisor_model": "claude-opus-4-8", "quantities": ADVICE}, "0.05"),
    "snapshot": (
        SONNET | {"model": "claude-sonnet-4-5-20250929", "input_tokens": 10_000, "output_tokens": 1_000},
        "0.045",
    ),
    "peak": (DEEPSEEK | {"ended_at": "2026-12-01T09:59:59Z"}, "1.5"),
    "off-peak": (DEEPSEEK | {"ended_at": "2026-12-01T10:00:00Z"}, "0.75"),
    "Friday's peak": (DEEPSEEK | {"ended_at": "2026-12-04T01:00:00Z"}, "1.5"),
    "Saturday": (DEEPSEEK | {"ended_at": "2026-12-05T01:00:00Z"}, "0.75"),
    "Sunday": (DEEPSEEK | {"ended_at": "2026-12-06T09:00:00Z"}, "0.75"),
    "before any peak": (DEEPSEEK | {"model": "deepseek-v4-pro", "ended_at": "2026-08-14T02:00:00Z"}, "1.305"),
    "the one dear Saturday": (DEEPSEEK | {"model": "deepseek-v4-pro", "ended_at": "2026-08-22T02:00:00Z"}, "5.28"),
    "deployment": (
        {"provider": "azure", "model": "eu-prod", "served_model": "gpt-5-2025-08-07", "input_tokens": 10**6},
        "1.25",
    ),
    "reported": (GPT_5 | {"input_tokens": 10**6, "reported_cost": "1.3"}, "1.3"),
    "unknown tier": (GPT_5 | {"input_tokens": 1, "service_tier": "scale"}, None),
    "unknown region": (SONNET | {"input_tokens": 10**5, "region": "us"}, None),
    "unknown tool": (GPT_5 | {"input_tokens": 1, "quantities": {"image_generations": 2}}, None),
}


def test_adopted_prices_charge_what_the_provider_bills_and_leave_the_rest_unpriced(cli):
    cli.books.store(*(call(**fields, job=name) for name, (fields, _) in BILLS.items()))
    output = cli("prices adopt")
    costs = {name: cost and Decimal(cost) for name, (_, cost) in BILLS.items()}
    assert dict(cli.books.rows("SELECT job, cost FROM calls")) == costs
    for lack in ("rates for service tier scale.", "rates for region us.", "per_thousand_image_generations.", "a count"):
        assert f"still have no price, for want of {lack}" in output
    assert cli.books.value("SELECT same_as FROM prices WHERE model = 'eu-prod'") == "gpt-5-2025-08-07"

    cli("provider model anthropic claude-sonnet-4-5 --region us --multiplier 1.1 --from 2026-12-01")
    cli("provider model openai gpt-5 --rate per_thousand_image_generations=40 --from 2026-12-01")
    costs |= {"unknown region": Decimal("0.33"), "unknown tool": Decimal("0.08000125")}
    assert dict(cli.books.rows("SELECT job, cost FROM calls")) == costs
    assert cli.books.value("SELECT max(other_rates['per_thousand_image_generations']) FROM prices") == 40

    # A statement's meters, each times its rate, add up to what the calls cost.
    with Reader(Database(cli.books.ledger)) as reader:
        sums = charge_sums(reader, TermsBook(reader.snapshot, TimeRange(utc("2026-08-01"), NOW), "auto"), ["job"])
        rows = list(charge_rows(reader.snapshot.price_book, sums))
    for row in rows:
        picos = sum(rate.picos * quantity for rate, quantity in row["metered"].items())
        assert from_picos(picos // 10**6) == (costs[row["label_0"]] or 0), row["label_0"]
    assert len(rows) == len(BILLS)

    cli.write("listed.csv", cli("prices list --format csv"))
    cli("prices import listed.csv --data other")
    assert cli("prices list --data other") == cli("prices list")
    assert "nothing changed" in cli("prices import listed.csv --data other")


def test_a_usual_name_covers_its_snapshots_and_deployments_but_a_dearer_snapshot_keeps_its_own_price(cli):
    models = ("eu-prod", "gpt-4o-2024-05-13", "gpt-4o-2024-08-06")
    cli("prices adopt work gpt-4o --listed-as openai --from 2026-12-01")
    cli("provider model work eu-prod --same-as gpt-4o --from 2026-12-01")
    cli.books.store(*(call(provider="work", model=model, input_tokens=10**6) for model in models))
    assert cli.books.rows("SELECT cost FROM calls ORDER BY model") == [(2.5,), (5,), (2.5,)]


def test_a_price_from_before_layers_keeps_its_stored_costs_until_it_is_set_again(cli):
    tokens = {"input_tokens": 10**6, "output_tokens": 10**6}
    cli.books.store(
        price(**GPT_5, per_million_input=2, per_million_output=10),
        price(**GPT_5, tenant="acme", per_million_input=1),
        call(**GPT_5, **tokens, job="1 own"),
        call(**GPT_5 | {"model": "gpt-5-2025-08-07"}, **tokens, tenant="globex", job="2 dated"),
        call(**GPT_5, **tokens, tenant="globex", service_tier="priority", job="3 priority"),
    )
    cli("rebuild")
    cli("verify")
    assert cli.books.rows("SELECT cost FROM calls ORDER BY job") == [(1,), (None,), (None,)]
    cli("prices adopt")
    assert cli.books.rows("SELECT cost FROM calls ORDER BY job") == [(1,), (11.25,), (22.5,)]
    cli("provider model openai gpt-5 --per-million-input 2 --from 2026-01-01")
    cli("provider model openai gpt-5 --tenant acme --per-million-input 1 --from 2026-01-01")
    assert cli.books.rows("SELECT cost FROM calls ORDER BY job") == [(11,), (12,), (22.5,)]


def listed_models(provider):
    for model in get_snapshot().find_provider(None, provider, None).models:
        with suppress(NotListed):
            listed = ListedModel(provider, model.id)
            yield model, listed, listed.changes(Scope(provider, model.id), utc("2025-01-01"), NOW)


@pytest.mark.parametrize("provider", ["anthropic", "openai", "google", "deepseek"])
def test_adopted_prices_charge_what_the_package_itself_works_out(provider):
    compared = 0
    for model, listed, changes in listed_models(provider):
        book = PriceBook(records_for(changes, PriceBook([]), NOW))
        contexts = [{}, *(variant.when for variant in model.price_variants or ())]
        times = [one.valid_from + timedelta(hours=hours) for one in changes for hours in (0, 2)]
        for ended_at, prompt, context in product(times, (200_000, 900_000), contexts):
            tokens = {"input_tokens": prompt, "cache_write_tokens": 7_000, "output_tokens": 1_234}
            names = {"id": "c", "node": "n", "tenant": "t", "provider": provider, "model": model.id}
            tier = next(iter(context.values()), None)
            ours = book.cost_of(Call(**names, ended_at=ended_at, cached_tokens=11_000, service_tier=tier, **tokens))
            # The package has DeepSeek's peak hours at weekends too, and before there were any.
            is_peakless = provider == "deepseek" and (ended_at.weekday() > 4 or ended_at < utc("2026-08-17"))
            if ours is not None and not listed.left_out and not (is_peakless and 1 <= ended_at.hour < 10):
                usage = Usage(cache_read_tokens=11_000, **tokens)
                theirs = calc_price(
                    usage, model.id, provider_id=provider, genai_request_timestamp=ended_at, price_context=context
                )
                assert abs(ours - theirs.total_price) < Decimal("1e-11"), (model.id, ended_at, context)
                compared += 1
    assert compared > 40
