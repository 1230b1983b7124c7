"""What the ledger says of a month now, exactly, for each tenant, model and set of terms."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.chargeback import Adjustment, CostCenter, Markup
from fleetmeter_core.events.finance import Figures, NodeCost, Payer, Rate, ServerGpus, Terms
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.price_book import Scope, to_picos
from fleetmeter_warehouse.digests import repr_digest
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.adjustments import adjustments_of
from fleetmeter_warehouse.reports.statements.cents import Item
from fleetmeter_warehouse.reports.statements.charges import SUMMED, charge_rows, charge_sums
from fleetmeter_warehouse.reports.statements.node_days import node_shares
from fleetmeter_warehouse.reports.statements.tables import label_names, whole_rows
from fleetmeter_warehouse.reports.statements.terms import TermsBook

IDLE_ITEM: Item = Payer(), Terms()

_DATED: tuple[Any, ...] = (Price, ExchangeRate, NodeCost, ServerGpus, Markup, CostCenter)
_NO_FIGURES = Figures()._asdict()
# Each of a line's figures that nodes' shares have, and its name there.
_OF_SHARES = {"gpu_microseconds": "microseconds", "gpu_picos": "picos", "idle_picos": "idle_picos"}

# A call's values in the further dimensions that were asked for.
type Labels = tuple[Any, ...]


class LineTotals:
    """A line in the making. `figures` has the names of `Figures`, in their order."""

    __slots__ = ("figures", "metered")

    def __init__(self) -> None:
        self.figures: dict[str, int] = _NO_FIGURES.copy()
        self.metered: dict[Rate, int] = {}

    def add(self, figures: Iterable[tuple[str, int]], metered: Iterable[tuple[Rate, int]] = (), sign: int = 1) -> None:
        for name, figure in figures:
            self.figures[name] += sign * figure
        for rate, quantity in metered:
            self.metered[rate] = self.metered.get(rate, 0) + sign * quantity


TotalsByItem = defaultdict[Item, LineTotals]


class MonthSums(NamedTuple):
    """A month's `charge_sums` and `node_shares`. Both have a payer's columns, and these of the further labels."""

    charges: pa.Table
    shares: pa.Table
    labels: list[str]

    @classmethod
    def of(cls, reader: Reader, book: TermsBook, labels: Sequence[str] = ()) -> MonthSums:
        """`labels` are SQL. A closing asks for the same sums three times."""
        if (key := (cls, book.period, *labels)) not in reader.kept:
            shares = node_shares(reader, book.period, labels, book)
            reader.kept[key] = cls(charge_sums(reader, book, labels), shares, label_names(labels))
        return cast(MonthSums, reader.kept[key])

    def only(self, tenants: Collection[str | None]) -> MonthSums:
        wanted = pc.field("tenant").isin(pa.array(tenants, pa.string()))
        return MonthSums(self.charges.filter(wanted), self.shares.filter(wanted), self.labels)


def tally(reader: Reader, book: TermsBook) -> TotalsByItem:
    lines = tally_by_labels(reader, MonthSums.of(reader, book), book)
    return defaultdict(LineTotals, {item: totals for (item, _), totals in lines.items()})


def tally_by_labels(reader: Reader, sums: MonthSums, book: TermsBook) -> dict[tuple[Item, Labels], LineTotals]:
    """For each line, and each set of values that its calls have in the further labels."""
    lines = defaultdict[tuple[Item, Labels], LineTotals](LineTotals)

    @cache
    def item_of(provider: str, model: str, tenant: str, node: str | None, stretch_us: int | None, local: bool) -> Item:
        terms = book.of_calls(Scope(provider, model, tenant, node), stretch_us, local=local)
        return Payer(tenant, provider, model), terms

    def line_of(row: dict[str, Any], *, local: bool) -> LineTotals:
        scope = row["provider"], row["model"], row["tenant"], row.get("priced_node")
        item = item_of(*scope, row["stretch_us"], local) if row["model"] else IDLE_ITEM
        return lines[item, tuple(map(row.get, sums.labels))]

    for row in reader.until_stopped(charge_rows(book.prices, sums.charges)):
        figures = [*((name, row[name]) for name in SUMMED), ("charges_picos", to_picos(row["cost"]))]
        if row["tokens_estimated"]:
            tokens = row["input_tokens"] + row["output_tokens"]
            figures += ("estimated_calls", row["calls"]), ("estimated_tokens", tokens)
        # A month that was closed without list prices must not get a correction for them.
        metered = ((rate if book.local_calls else Rate(*rate[:3]), it) for rate, it in row["metered"].items())
        line_of(row, local=row["locality"] == "local").add(figures, metered)
    shares = sums.shares.select([*Payer._fields, *sums.labels, "stretch_us", *_OF_SHARES.values()])
    if book.prices_by_node:
        shares = shares.append_column("priced_node", pc.coalesce(sums.shares["head"], sums.shares["node"]))
    for row in reader.until_stopped(whole_rows(added_up([shares], [*_OF_SHARES.values()]))):
        line_of(row, local=True).add((name, row[column]) for name, column in _OF_SHARES.items())
    return lines


def digest(snapshot: Snapshot, month: str, book: TermsBook) -> str:
    """While this stays the same, so do the month's lines. It spares a statement from adding up all earlier ones."""
    sources = sorted(file.name for file in book.files)
    sources += [event.id for kind in _DATED for event in snapshot.controls(kind) if event.valid_from < book.last_end]
    entries = {adjustment.entry for adjustment in snapshot.controls(Adjustment) if adjustment.month == month}
    sources += [adjustment.id for adjustment in snapshot.controls(Adjustment) if adjustment.entry in entries]
    sources += [it.tenant for it in adjustments_of(snapshot, month, book.period) if it.tenant]
    return repr_digest(sources, 32)
