"""What the ledger says of a month now, exactly, for each tenant, model and set of terms."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fleetmeter_core.events.chargeback import Adjustment, CostCenter, Markup
from fleetmeter_core.events.finance import NodeCost, Payer, Rate, ServerGpus, Terms
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.price_book import Scope, to_picos
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.adjustments import adjustments_of
from fleetmeter_warehouse.reports.statements.cents import Item
from fleetmeter_warehouse.reports.statements.charges import SUMMED, charge_rows
from fleetmeter_warehouse.reports.statements.gpu_cost import IDLE, Labels, NodeShare, node_shares
from fleetmeter_warehouse.reports.statements.terms import TermsBook

IDLE_ITEM: Item = IDLE, Terms()

_DATED: tuple[Any, ...] = (Price, ExchangeRate, NodeCost, ServerGpus, Markup, CostCenter)


@dataclass
class LineTotals:
    """A line in the making. `figures` has the names of `Figures`."""

    figures: Counter[str] = field(default_factory=Counter)
    metered: Counter[Rate] = field(default_factory=Counter)


TotalsByItem = defaultdict[Item, LineTotals]
TotalsByLabels = defaultdict[tuple[Item, Labels], LineTotals]


def tally(reader: Reader, book: TermsBook) -> TotalsByItem:
    return defaultdict(LineTotals, {item: totals for (item, _), totals in tally_by(reader, book, ()).items()})


def tally_by(reader: Reader, book: TermsBook, labels: Sequence[str]) -> TotalsByLabels:
    """For each line, and each set of values that its calls have in these further labels, which are SQL."""
    lines: TotalsByLabels = defaultdict(LineTotals)
    labelled, terms_of = (*labels, book.stretch_sql()), cache(book.of_calls)
    for row in charge_rows(reader, book.period, labelled):
        *values, stretch_us = (row[f"label_{number}"] for number in range(len(labelled)))
        scope = Scope(row["provider"], row["model"], row["tenant"], row["priced_node"])
        terms = terms_of(scope, stretch_us, local=row["locality"] == "local")
        line = lines[(Payer(row["tenant"], row["provider"], row["model"]), terms), tuple(values)]
        line.figures.update({name: row[name] for name in SUMMED}, charges_picos=to_picos(row["cost"]))
        if row["tokens_estimated"]:
            tokens = row["input_tokens"] + row["output_tokens"]
            line.figures.update(estimated_calls=row["calls"], estimated_tokens=tokens)
        for rate, quantity in row["metered"].items():
            # A month that was closed without list prices must not get a correction for them.
            line.metered[rate if book.local_calls else Rate(*rate[:3])] += quantity
    for share in month_shares(reader, book, labels):
        *values, stretch_us, head = share.labels
        item, (tenant, provider, model) = IDLE_ITEM, share.payer
        if provider and model:
            item = share.payer, terms_of(Scope(provider, model, tenant, head or share.node), stretch_us, local=True)
        lines[item, tuple(values)].figures.update(
            gpu_microseconds=share.microseconds, gpu_picos=share.picos, idle_picos=share.idle_picos
        )
    return lines


def month_shares(reader: Reader, book: TermsBook, labels: Sequence[str] = ()) -> list[NodeShare]:
    """After `labels`, each has its stretch of terms and its server's head node. A workbook reads them a second time."""
    labelled = (*labels, book.stretch_sql(), "head")
    if (key := ("month_shares", book.period, labelled)) not in reader.kept:
        reader.kept[key] = list(node_shares(reader, book.period, labels=labelled))
    return list(reader.kept[key])


def digest(snapshot: Snapshot, month: str, book: TermsBook) -> str:
    """While this stays the same, so do the month's lines. It spares a statement from adding up all earlier ones."""
    sources = sorted(file.name for file in book.files)
    sources += [event.id for kind in _DATED for event in snapshot.controls(kind) if event.valid_from < book.last_end]
    entries = {adjustment.entry for adjustment in snapshot.controls(Adjustment) if adjustment.month == month}
    sources += [adjustment.id for adjustment in snapshot.controls(Adjustment) if adjustment.entry in entries]
    sources += [it.tenant for it in adjustments_of(snapshot, month, book.period) if it.tenant]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:32]
