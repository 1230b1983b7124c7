"""What the ledger says of a month now, exactly, for each tenant and model."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from fleetmeter_core.events.finance import Meter, NodeCost, Payer, Rate, ServerGpus
from fleetmeter_core.events.prices import Price
from fleetmeter_core.price_book import Scope, rates_for, to_picos
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.file_groups import added_up, file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.statements.gpu_cost import Labels, node_shares
from fleetmeter_warehouse.reports.statements.node_days import files_running_in
from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.sql import label_parts, render

_SUMMED = ("calls", "unpriced_calls", *TOKENS, "microseconds")
# In the order of the meters and of the rates.
_QUANTITIES = ("microseconds", "plain_input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")


@dataclass
class LineTotals:
    """A line in the making. `figures` has the names of `Figures`."""

    figures: Counter[str] = field(default_factory=Counter)
    metered: Counter[Rate] = field(default_factory=Counter)


TotalsByPayer = defaultdict[Payer, LineTotals]
TotalsByLabels = defaultdict[tuple[Payer, Labels], LineTotals]


def tally(reader: Reader, period: TimeRange) -> TotalsByPayer:
    return defaultdict(LineTotals, {payer: totals for (payer, _), totals in tally_by(reader, period, ()).items()})


def tally_by(reader: Reader, period: TimeRange, labels: Sequence[str]) -> TotalsByLabels:
    """For each payer, and each set of values that its calls have in these further dimensions."""
    lines: TotalsByLabels = defaultdict(LineTotals)
    _add_charges(reader, period, labels, lines)
    for share in node_shares(reader, period, labels=labels):
        lines[share.payer, share.labels].figures.update(
            gpu_microseconds=share.microseconds, gpu_picos=share.picos, idle_picos=share.idle_picos
        )
    return lines


def digest(snapshot: Snapshot, period: TimeRange) -> str:
    """While this stays the same, so does the tally. It spares each statement from adding up all earlier months."""
    assert period.since and period.until
    dated: list[Price | NodeCost | ServerGpus] = [
        *snapshot.controls(Price),
        *snapshot.controls(NodeCost),
        *snapshot.controls(ServerGpus),
    ]
    sources = sorted(file.name for file in files_running_in(snapshot, period.since, period.until))
    sources += [event.id for event in dated if event.valid_from < period.until]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:32]


def _add_charges(reader: Reader, period: TimeRange, labels: Sequence[str], lines: TotalsByLabels) -> None:
    assert period.since and period.until
    book = reader.snapshot.price_book
    prices = [price for history in book.histories.values() for price in history if price.valid_from < period.until]
    starts = {period.since, *(price.valid_from for price in prices if price.valid_from > period.since)}
    lengths = sorted({0, *(tier.above_input_tokens + 1 for price in prices for tier in price.tiers)})
    keys = {
        "node": "node" if any(price.node for price in prices) else "NULL",
        "epoch": _floor_among("epoch_us(ended_at)", sorted(map(to_microseconds, starts))),
        "labels": label_parts(labels)["labels"],
        "tier": _floor_among("input_tokens", lengths),
    }
    for row in _charges(reader, period, keys):
        values = tuple(row[f"label_{number}"] for number in range(len(labels)))
        line = lines[Payer(row["tenant"], row["provider"], row["model"]), values]
        line.figures.update({name: row[name] for name in _SUMMED}, charges_picos=to_picos(row["cost"]))
        if row["tokens_estimated"]:
            tokens = row["input_tokens"] + row["output_tokens"]
            line.figures.update(estimated_calls=row["calls"], estimated_tokens=tokens)
        if row["charged"]:
            scope = Scope(row["provider"], row["model"], row["tenant"], row["priced_node"])
            price = book.price_at(scope, from_microseconds(row["epoch"]))
            rates = rates_for(price, row["tier"]) if price else [0] * len(_QUANTITIES)
            for meter, picos, quantity in zip(get_args(Meter), rates, _QUANTITIES, strict=True):
                if picos or meter != "seconds":
                    line.metered[Rate(meter, picos, price.valid_from if price else None)] += row[quantity]


def _charges(reader: Reader, period: TimeRange, keys: Mapping[str, str]) -> list[dict[str, Any]]:
    parts = []
    for group in file_groups(reader.snapshot, period):
        sql = render(template("statements/charges"), reader.snapshot, call=group.calls, in_range=group.in_range, **keys)
        parts.append(group.fetch(reader, sql))
    summed = [*dict.fromkeys((*_SUMMED, *_QUANTITIES)), "cost"]
    rows = added_up(parts, summed).to_pylist()
    return [row | {name: int(row[name]) for name in summed[:-1]} for row in rows]


def _floor_among(value: str, steps: Sequence[int]) -> str:
    """SQL for the last of the sorted steps that the value has reached, as a binary search. Null gets the first."""
    if len(steps) == 1:
        return f"CAST({steps[0]} AS BIGINT)"
    below, above = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    return f"CASE WHEN {value} >= {above[0]} THEN {_floor_among(value, above)} ELSE {_floor_among(value, below)} END"
