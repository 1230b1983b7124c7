"""The statement in FOCUS 1.2, the FinOps Foundation's format for cost and usage.

BilledCost is the charges. GPU cost is not billed, so it has rows of its own that cost 0 and fill the x_ columns.
"""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from fleetmeter_core.dimensions import tag_name
from fleetmeter_core.events.finance import Line, Rate
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown
from fleetmeter_warehouse.reports.statements.cents import CENT_PICOS, apportion, scaled
from fleetmeter_warehouse.reports.statements.gpu_cost import IDLE
from fleetmeter_warehouse.reports.statements.rows import CENTS, Idle, Metered, shown_parts
from fleetmeter_warehouse.reports.statements.statement import Statement

_COSTS = {"BilledCost": CENTS, "EffectiveCost": CENTS} | dict.fromkeys(
    ("ListCost", "ContractedCost"), pa.decimal128(38, 18)
)
_PRICES = dict.fromkeys(("ListUnitPrice", "ContractedUnitPrice"), pa.decimal128(38, 12))
_QUANTITIES = dict.fromkeys(("PricingQuantity", "ConsumedQuantity"), pa.decimal128(38, 6))
_TEXTS = (
    *("BillingAccountId", "BillingAccountName", "BillingCurrency", "BillingPeriodStart", "BillingPeriodEnd"),
    *("ChargePeriodStart", "ChargePeriodEnd", "ChargeCategory", "ChargeClass", "ChargeFrequency", "ChargeDescription"),
    *("InvoiceIssuerName", "ProviderName", "PublisherName", "ServiceCategory", "ServiceSubcategory", "ServiceName"),
    *("SkuId", "SkuPriceId", "SkuMeter", "PricingUnit", "ConsumedUnit", "InvoiceId"),
)
_OWN = {"x_Model": pa.string(), "x_AllocatedGpuCost": CENTS, "x_IdleGpuCost": CENTS}
_CAVEATS = dict.fromkeys(("x_UnpricedCalls", "x_EstimatedTokens"), pa.int64())
SCHEMA = pa.schema(dict.fromkeys(_TEXTS, pa.string()) | _QUANTITIES | _PRICES | _COSTS | _OWN | _CAVEATS)

_FREE = Decimal(0)


def focus_rows(breakdown: Breakdown, idle: Idle = "line") -> pa.Table:
    rows = []
    for line, labels, _ in shown_parts(breakdown, idle):
        shared, figures = _of_line(breakdown.statement, line) | _label_columns(labels), line.figures
        # These are the whole line's, so only its first row has them.
        caveats = {"x_UnpricedCalls": figures.unpriced_calls, "x_EstimatedTokens": figures.estimated_tokens}
        for charge in _charges(line):
            rows.append(shared | charge | caveats)
            caveats = dict.fromkeys(caveats, 0)
    added = [(name, pa.string()) for name in _label_columns(dict.fromkeys(breakdown.by))]
    return pa.Table.from_pylist(rows, pa.schema([*SCHEMA, *added]))


def _label_columns(labels: Mapping[str, str | None]) -> dict[str, str | None]:
    """Tags go in FOCUS's own column, as a JSON object. Any other dimension gets a column such as x_KeyId."""
    columns = {f"x_{name.title().replace('_', '')}": value for name, value in labels.items() if not tag_name(name)}
    if len(columns) < len(labels):
        tags = {tag: value for name, value in labels.items() if (tag := tag_name(name)) and value}
        columns["Tags"] = msgspec.json.encode(tags).decode() if tags else None
    return columns


def _of_line(statement: Statement, line: Line) -> dict[str, Any]:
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
        "x_AllocatedGpuCost": _FREE,
        "x_IdleGpuCost": _FREE,
    }


def _charges(line: Line) -> Iterator[dict[str, Any]]:
    figures = line.figures
    exact = {rate: quantity * rate.picos for rate, quantity in line.metered if rate.picos}
    cents = apportion(figures.charges_cents, exact, CENT_PICOS * 10**6)
    for rate, quantity in line.metered:
        yield _charge(line, rate.meter, _units(rate), Metered.of(rate, quantity), scaled(cents.get(rate, 0), 2))
    if figures.unpriced_calls:
        yield _free(line, "unpriced_calls", "Requests", Decimal(figures.unpriced_calls))
    if figures.gpu_microseconds or figures.gpu_cents or figures.idle_cents:
        allocated = {"x_AllocatedGpuCost": scaled(figures.gpu_cents, 2), "x_IdleGpuCost": scaled(figures.idle_cents, 2)}
        yield _free(line, "gpu_seconds", "GPU-Seconds", scaled(figures.gpu_microseconds, 6)) | allocated


def _units(rate: Rate) -> tuple[str, str]:
    return ("Seconds", "Seconds") if rate.meter == "seconds" else ("Tokens", "1000000 Tokens")


def _free(line: Line, meter: str, unit: str, quantity: Decimal) -> dict[str, Any]:
    return _charge(line, meter, (unit, unit), Metered(quantity, quantity, _FREE, _FREE), _FREE)


def _charge(line: Line, meter: str, units: tuple[str, str], metered: Metered, billed: Decimal) -> dict[str, Any]:
    subject = "idle" if line.payer == IDLE else f"{line.payer.provider}/{line.payer.model}"
    return {
        "ChargeDescription": f"{subject}: {meter.replace('_', ' ')}",
        "SkuId": f"{subject}:{meter}",
        "SkuPriceId": f"{subject}:{meter}@{metered.unit_price.normalize():f}",
        "SkuMeter": meter,
        "ConsumedQuantity": metered.quantity,
        "ConsumedUnit": units[0],
        "PricingQuantity": metered.units,
        "PricingUnit": units[1],
        **dict.fromkeys(_PRICES, metered.unit_price),
        **dict.fromkeys(("ListCost", "ContractedCost"), metered.amount),
        **dict.fromkeys(("BilledCost", "EffectiveCost"), billed),
    }


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
