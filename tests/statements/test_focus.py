"""The rules of FOCUS 1.2 that its validator does not check."""

import json
import re
from decimal import Decimal

import pytest

from tests.support.books import Books, call, price
from tests.support.statements import close, columns, rows_of, total, two_tenants

NEVER_NULL = (
    *("BilledCost", "EffectiveCost", "ListCost", "ContractedCost", "BillingAccountId", "BillingCurrency"),
    *("BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd", "ChargeCategory"),
    *("InvoiceIssuerName", "ProviderName", "PublisherName", "ServiceCategory", "ServiceName", "SkuId", "SkuPriceId"),
    *("PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit", "ListUnitPrice"),
)
CLAUDE = {"provider": "anthropic", "model": "claude"}


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """November has tiers, a change of price, a node's own price, an unpriced call and a correction of October."""
    books = Books(tmp_path_factory.mktemp("focus"), billing={"timezone": "Europe/Budapest"})
    books.store(
        call(**CLAUDE, ended_at="2026-10-05T10:00:00Z", output_tokens=10**6), price(**CLAUDE, per_million_output="20")
    )
    close(books, "2026-10")
    tier = {"above_input_tokens": 200_000, "per_million_input": "6"}
    books.store(
        *two_tenants("2026-11-02"),
        price(per_second="1"),
        price(node="gpu-1", per_second="0.000123", per_million_output="0.777"),
        price(**CLAUDE, per_million_input="3", per_million_cached="0.3", per_million_output="15", tiers=[tier]),
        price(**CLAUDE, per_million_input="2", valid_from="2026-11-15T00:00:00Z"),
        call(**CLAUDE, ended_at="2026-11-02T00:00:00Z", input_tokens=200_000, cached_tokens=1_234),
        call(**CLAUDE, ended_at="2026-11-02T00:00:00Z", input_tokens=200_001),
        call(**CLAUDE, ended_at="2026-11-02T00:00:00Z", input_tokens=99, outcome="refused"),
        call(**CLAUDE, ended_at="2026-11-15T00:00:00Z", input_tokens=300_000),
        call(provider="openai", ended_at="2026-11-02T00:00:00Z", input_tokens=5),
    )
    return books


@pytest.fixture(scope="module")
def rows(books):
    return rows_of(books, "2026-11", "focus")


def test_every_row_is_whole_and_its_cost_is_its_price_times_its_quantity(rows):
    assert len(rows) == 14
    for row in rows:
        assert all(row[name] for name in NEVER_NULL)
        assert row["ChargeCategory"] == "Usage"
        assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:00:00Z", row[name]) for name in row if "Period" in name)
        units, block = Decimal(row["PricingQuantity"]), row["PricingUnit"].removesuffix(row["ConsumedUnit"])
        assert Decimal(row["ConsumedQuantity"]) == units * int(block or 1)
        assert Decimal(row["ListUnitPrice"]) * units == Decimal(row["ListCost"])
        assert Decimal(row["ContractedUnitPrice"]) * units == Decimal(row["ContractedCost"])
        assert abs(Decimal(row["BilledCost"]) - Decimal(row["ListCost"])) < Decimal("0.01")


def test_each_price_has_its_own_row(rows):
    prompts = [row for row in rows if row["SkuId"] == "anthropic/claude:input_tokens"]
    assert [(total([row], "ListUnitPrice"), total([row], "ConsumedQuantity")) for row in prompts] == [
        (3, 198_766),
        (6, 200_001),
        (2, 300_000),
    ]
    assert len({row["SkuPriceId"] for row in prompts}) == 3


def test_a_correction_takes_back_the_old_price_and_names_its_period(rows):
    corrections = [row for row in rows if row["ChargeClass"]]
    assert columns(corrections, "ChargeClass", "BilledCost", "ChargePeriodStart", "BillingPeriodStart") == [
        ("Correction", "15.00", "2026-09-30T22:00:00Z", "2026-10-31T23:00:00Z"),
        ("Correction", "-20.00", "2026-09-30T22:00:00Z", "2026-10-31T23:00:00Z"),
    ]


@pytest.mark.parametrize("idle", ["line", "share"])
def test_it_adds_up_to_the_statement_and_the_ledger(books, idle):
    rows, lines = (rows_of(books, "2026-11", name, idle=idle) for name in ("focus", "csv"))
    for tenant in ("a", "b", "acme"):
        billed = total([row for row in rows if row["InvoiceId"] == f"2026-11/{tenant}"], "BilledCost")
        assert billed == total([line for line in lines if line["tenant"] == tenant], "amount_due")
    assert (total(rows, "x_AllocatedGpuCost"), total(rows, "x_UnpricedCalls")) == (Decimal("8.80"), 1)
    october = total(rows_of(books, "2026-10", "focus"), "ListCost")
    assert october + total(rows, "ListCost") == books.value("SELECT sum(cost) FROM calls")


def test_a_discount_leaves_the_list_price_and_adjustments_have_their_category(tmp_path):
    books, since = Books(tmp_path), {"valid_from": "2026-10-01T00:00:00Z"}
    tokens = {"ended_at": "2026-10-05T10:00:00Z", "output_tokens": 10**6, "tags": {"project": "atlas"}}
    books.store(
        *two_tenants(),
        *(call(**CLAUDE, **tokens, tenant=tenant) for tenant in "abc"),
        price(**CLAUDE, per_million_output="20"),
        price(**CLAUDE, tenant="b", per_million_output="15"),
        {"type": "markup", "tenant": "a", "percent": "-20", **since},
        {"type": "cost_center", "tenant": "a", "cost_center": "research", **since},
        {"type": "adjustment", "entry": "1", "month": "2026-10", "tenant": "a", "amount": "-3", "reason": "Outage"},
        {"type": "adjustment", "entry": "2", "month": "2026-10", "tenant": "b", "amount": "4", "reason": "Fee"},
    )
    rows = rows_of(books, "2026-10", "focus", by=["tag.project"])
    cloud = [row for row in rows if row["x_Model"] == "claude"]
    assert {row["SkuPriceId"] for row in cloud} == {"anthropic/claude:output_tokens@20"}
    costs = ("ListUnitPrice", "ListCost", "ContractedUnitPrice", "BilledCost")
    assert [[Decimal(row[name]) for name in costs] for row in cloud] == [[20, 20, 16, 16], [20, 20, 15, 15], [20] * 4]
    assert json.loads(cloud[0]["Tags"]) == {"cost_center": "research", "project": "atlas"}

    hardware = [row for row in rows if row["SkuMeter"] == "gpu_seconds"]
    assert columns(hardware, "BillingAccountId", "BilledCost") == [("a", "1.32"), ("b", "1.65"), ("Fleetmeter", "0.00")]
    for row in hardware:
        for kind in ("List", "Contracted"):
            assert Decimal(row[f"{kind}UnitPrice"]) * Decimal(row["PricingQuantity"]) == Decimal(row[f"{kind}Cost"])
    shown = ("ChargeCategory", "ChargeFrequency", "ChargeDescription", "BilledCost", "ConsumedQuantity")
    assert columns([row for row in rows if not row["SkuId"]], *shown) == [
        ("Credit", "One-Time", "Outage", "-3.00", ""),
        ("Adjustment", "One-Time", "Fee", "4.00", ""),
    ]


def test_further_quantities_and_a_reported_cost_are_billed_in_units_of_their_own(tmp_path):
    books, at = Books(tmp_path), {"ended_at": "2026-10-05T10:00:00Z"}
    books.store(
        price(**CLAUDE, per_million_output="20", other_rates={"per_thousand_web_searches": "10"}),
        call(**CLAUDE, **at, quantities={"web_searches": 500}),
        call(provider="openrouter", **at, reported_cost="1.234567891"),
        {"type": "markup", "tenant": "acme", "percent": "10", "valid_from": "2026-10-01T00:00:00Z"},
    )
    rows = rows_of(books, "2026-10", "focus")
    assert columns(rows, "SkuMeter", "BilledCost") == [("web_searches", "5.50"), ("reported_cost", "1.35")]
    assert [(total([row], "ConsumedQuantity"), total([row], "ListCost")) for row in rows] == [
        (500, 5),
        (1, Decimal("1.234567891")),
    ]
