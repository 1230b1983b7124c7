"""The statement in FOCUS 1.2, the FinOps Foundation's format for cost and usage.

BilledCost is the amount due. GPU cost has rows of its own, which fill the x_ columns and are billed if it is due.
"""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from fleetmeter_core.dimensions import COST_CENTER, tag_name
from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.finance import Idle, Line, Payer, Rate
from fleetmeter_core.price_book import MILLION
from fleetmeter_warehouse.reports.formats import money_type
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown
from fleetmeter_warehouse.reports.statements.cents import apportion, cent_picos, nearest, percent_of, scaled
from fleetmeter_warehouse.reports.statements.charges import REPORTED_COST
from fleetmeter_warehouse.reports.statements.rows import Metered, cents_of, shown_parts
from fleetmeter_warehouse.reports.statements.statement import Statement

_TEXTS = (
    *("BillingAccountId", "BillingAccountName", "BillingCurrency", "BillingPeriodStart", "BillingPeriodEnd"),
    *("ChargePeriodStart", "ChargePeriodEnd", "ChargeCategory", "ChargeClass", "ChargeFrequency", "ChargeDescription"),
    *("InvoiceIssuerName", "ProviderName", "PublisherName", "ServiceCategory", "ServiceSubcategory", "ServiceName"),
    *("SkuId", "SkuPriceId", "SkuMeter", "PricingUnit", "ConsumedUnit", "InvoiceId"),
)
_BILLED = ("BilledCost", "EffectiveCost")
_BEFORE_ROUNDING = ("ListCost", "ContractedCost")
_CAVEATS = ("x_UnpricedCalls", "x_EstimatedTokens")
_GPU_COSTS = ("x_AllocatedGpuCost", "x_IdleGpuCost")

type Row = dict[str, Any]


def focus_rows(breakdown: Breakdown, idle: Idle | None = None) -> pa.Table:
    closing, rows = breakdown.statement.closing, []
    for line, labels, _ in shown_parts(breakdown, idle):
        dimensions = {COST_CENTER: line.terms.cost_center, **labels}
        shared, figures = _of_line(breakdown.statement, line) | _label_columns(dimensions), line.figures
        # These are the whole line's, so only its first row has them.
        caveats = dict(zip(_CAVEATS, (figures.unpriced_calls, figures.estimated_tokens), strict=True))
        for charge in _charges(line, closing.places):
            rows.append(shared | charge | caveats)
            caveats = dict.fromkeys(caveats, 0)
    return pa.Table.from_pylist(rows, _schema(breakdown))


def _schema(breakdown: Breakdown) -> pa.Schema:
    closing = breakdown.statement.closing
    # A month that was closed before there were cost centres exports as it did.
    labels = dict.fromkeys((*breakdown.by, *[COST_CENTER] * bool(closing.local_calls)))
    types = (
        (_TEXTS, pa.string()),
        (("PricingQuantity", "ConsumedQuantity"), pa.decimal128(38, 6)),
        (("ListUnitPrice", "ContractedUnitPrice"), pa.decimal128(38, MONEY_PLACES)),
        (_BILLED, money_type(closing.places)),
        (_BEFORE_ROUNDING, pa.decimal128(38, 18)),
        (("x_Model",), pa.string()),
        (_GPU_COSTS, money_type(closing.places)),
        (_CAVEATS, pa.int64()),
        (tuple(_label_columns(labels)), pa.string()),
    )
    return pa.schema([(name, type_) for names, type_ in types for name in names])


def _label_columns(labels: Mapping[str, str | None]) -> dict[str, str | None]:
    """Tags go in FOCUS's own column, as a JSON object. Any other dimension gets a column such as x_KeyId.

    The cost centre gets both, since tools allocate by tags.
    """
    columns = {f"x_{name.title().replace('_', '')}": value for name, value in labels.items() if not tag_name(name)}
    tags = {tag_name(name) or name: value for name, value in labels.items() if tag_name(name) or name == COST_CENTER}
    if tags:
        given = {tag: value for tag, value in tags.items() if value}
        columns["Tags"] = msgspec.json.encode(given).decode() if given else None
    return columns


def _of_line(statement: Statement, line: Line) -> Row:
    closing, period = statement.closing, statement.periods[line.month]
    account = line.payer.tenant or closing.issuer
    assert period.since and period.until
    return {
        "BillingAccountId": account,
        "BillingAccountName": account,
        "BillingCurrency": closing.currency,
        "BillingPeriodStart": _time(closing.since),
        "BillingPeriodEnd": _time(closing.until),
        "ChargePeriodStart": _time(period.since),
        "ChargePeriodEnd": _time(period.until),
        "ChargeCategory": "Usage",
        "ChargeClass": None if line.month == closing.month else "Correction",
        "ChargeFrequency": "Usage-Based",
        "InvoiceId": f"{closing.month}/{account}",
        "InvoiceIssuerName": closing.issuer,
        "ProviderName": closing.issuer,
        "PublisherName": line.payer.provider or closing.issuer,
        "ServiceCategory": "AI and Machine Learning",
        "ServiceSubcategory": "Generative AI",
        "ServiceName": "LLM inference",
        "x_Model": line.payer.model,
        **dict.fromkeys(_GPU_COSTS, Decimal(0)),
    }


def _charges(line: Line, places: int) -> Iterator[Row]:
    figures, terms, due = line.figures, line.terms, cents_of(line)["amount_due"]
    if terms.entry:
        category = "Credit" if due < 0 and terms.basis == "adjustment" else "Adjustment"
        yield _lump_sum(category, terms.reason or terms.basis, scaled(due, places))
        return
    by_price = terms.basis == "price"
    prices = {rate: _unit_prices(line, rate) if by_price else (0, 0) for rate, _ in line.metered}
    exact = {rate: quantity * prices[rate][1] for rate, quantity in line.metered if prices[rate][1]}
    cents = apportion(due, exact, cent_picos(places) * MILLION)
    for rate, quantity in line.metered:
        yield _usage(line, rate.meter, quantity, prices[rate], scaled(cents.get(rate, 0), places))
    if figures.unpriced_calls:
        yield _usage(line, "unpriced_calls", figures.unpriced_calls, (0, 0), Decimal(0))
    if figures.gpu_microseconds or figures.gpu_cents or figures.idle_cents or (due and not by_price):
        costs = (scaled(cents, places) for cents in (figures.gpu_cents, figures.idle_cents))
        row = _usage(line, "gpu_seconds", figures.gpu_microseconds, (0, 0), Decimal(0))
        yield row | dict(zip(_GPU_COSTS, costs, strict=True)) | ({} if by_price else _at_gpu_cost(line, due, places))
    if by_price and due and not exact:
        yield _lump_sum("Adjustment", f"{_subject(line)}: rounding", scaled(due, places))


def _unit_prices(line: Line, rate: Rate) -> tuple[int, int]:
    """The list's, and the tenant's with its markup."""
    listed = rate.picos if rate.list_picos is None else rate.list_picos
    return listed, rate.picos + percent_of(rate.picos, line.terms.markup_percent)


def _usage(line: Line, meter: str, quantity: int, unit_prices: tuple[int, int], billed: Decimal) -> Row:
    listed, contracted = (Metered.of(meter, quantity, picos) for picos in unit_prices)
    sku = f"{_subject(line)}:{meter}"
    return {
        "ChargeDescription": f"{_subject(line)}: {meter.replace('_', ' ')}",
        "SkuId": sku,
        "SkuPriceId": f"{sku}@cost" if meter == REPORTED_COST else f"{sku}@{listed.unit_price.normalize():f}",
        "SkuMeter": meter,
        "ConsumedQuantity": listed.quantity,
        "ConsumedUnit": listed.unit,
        "PricingQuantity": listed.units,
        "PricingUnit": listed.pricing_unit,
        "ListUnitPrice": listed.unit_price,
        "ListCost": listed.amount,
        "ContractedUnitPrice": contracted.unit_price,
        "ContractedCost": contracted.amount,
        **dict.fromkeys(_BILLED, billed),
    }


def _at_gpu_cost(line: Line, due: int, places: int) -> Row:
    """A GPU-second has no price but what the month's came to. A correction of its cost alone has none at all."""
    microseconds, amounts = line.figures.gpu_microseconds, (line.figures.gpu_cents, due)
    if microseconds > 0 and min(amounts) >= 0:
        listed, contracted = (nearest(cents * cent_picos(places) * MILLION, microseconds) for cents in amounts)
        row = _usage(line, "gpu_seconds", microseconds, (listed, contracted), scaled(due, places))
    else:
        costs = {name: scaled(cents, places) for name, cents in zip(_BEFORE_ROUNDING, amounts, strict=True)}
        row = costs | dict.fromkeys(_BILLED, scaled(due, places)) | {"ListUnitPrice": None, "ContractedUnitPrice": None}
    return row | {"SkuPriceId": f"{_subject(line)}:gpu_seconds@cost"}


def _lump_sum(category: str, description: str, amount: Decimal) -> Row:
    kind = {"ChargeCategory": category, "ChargeFrequency": "One-Time", "ChargeDescription": description}
    return kind | dict.fromkeys((*_BILLED, *_BEFORE_ROUNDING), amount)


def _subject(line: Line) -> str:
    return "idle" if line.payer == Payer() else f"{line.payer.provider}/{line.payer.model}"


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
