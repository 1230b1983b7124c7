"""What `fleetmeter usage` prints for people."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import pyarrow as pa

from fleetmeter.cli.books import Books
from fleetmeter.cli.output import harmless, table_text
from fleetmeter_core.text import counted, money_text
from fleetmeter_warehouse.reports.buckets import Bucket
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.reports.speed import speed
from fleetmeter_warehouse.reports.usage import usage_with_total

# Shown only where a call had any.
_RARE_COLUMNS = ("cached_tokens", "cache_write_tokens", "reasoning_tokens", "unpriced_calls")


def usage_text(
    books: Books,
    period: TimeRange,
    filters: Filters = Filters(),  # noqa: B008
    by: Sequence[str] = ("tenant", "model"),
    bucket: Bucket | None = None,
    top: int | None = None,
) -> str:
    selection = Selection(period, filters)
    answer = books.report("/v1/usage", usage_with_total, selection, by, bucket, top)
    rows, sums = answer.rows, answer.extras["total"]
    if not sums["calls"]:
        return "No calls match." if period.since or period.until or filters.values else "No calls yet."
    shown = rows.drop_columns([name for name in _RARE_COLUMNS if not sums[name]])
    speeds = books.report("/v1/speed", partial(speed, percents=()), selection, ("provider", "model", "node")).rows
    currency = books.billing.currency
    blocks = (table_text(shown, period.zone, {"cost": currency}), _total(sums, currency), _speed_block(speeds))
    return "\n\n".join(filter(None, blocks))


def _total(sums: dict[str, Any], currency: str) -> str:
    tokens = f"{sums['input_tokens']:,} input and {sums['output_tokens']:,} output tokens"
    text = f"Total: {counted(sums['calls'], 'call')}, {tokens}"
    if sums["cost"] is not None:
        text += f", {money_text(Decimal(sums['cost']), currency)} {currency}"
    if unpriced := sums["unpriced_calls"]:
        text += f". The cost leaves out {counted(unpriced, 'call')} with no price; see `fleetmeter prices adopt`"
    return f"{text}."


def _speed_block(speeds: pa.Table) -> str:
    lines = [
        harmless(f"  {row['provider']}/{row['model']} on {row['node']}: {figures}")
        for row in speeds.to_pylist()
        if (figures := ", ".join(_figures(row)))
    ]
    return "\n".join(["Speed, by model (means over the calls that measured each):", *lines]) if lines else ""


def _figures(row: dict[str, Any]) -> Iterator[str]:
    if row["first_token_ms_count"]:
        yield f"first token {_duration(row['first_token_ms_mean'])} ({row['first_token_ms_count']} streamed)"
    for phase in ("prompt", "decode"):
        if row[f"{phase}_tps_count"]:
            yield f"{phase} {_number(row[f'{phase}_tps_mean'])} tok/s"
    if row["queued_ms_count"]:
        yield f"queued {_duration(row['queued_ms_mean'])}"


def _duration(milliseconds: float) -> str:
    return f"{_number(milliseconds)} ms" if round(milliseconds) < 1000 else f"{milliseconds / 1000:.2f} s"


def _number(value: float) -> str:
    return f"{value:.1f}" if round(value, 1) < 100 else f"{value:.0f}"
