"""What calls are due at, day by day, from the rollups. Each day goes by the terms at its end."""

from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal

from fleetmeter_core.events.finance import Payer, Terms
from fleetmeter_core.events.traffic import LOCAL_PROVIDER
from fleetmeter_core.price_book import Scope, from_picos
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.gpu_cost import node_shares
from fleetmeter_warehouse.reports.statements.statement import closed_months, terms_of


def daily_due(reader: Reader, month: str) -> Iterator[tuple[date, Payer, Decimal]]:
    """With markups and without adjustments. A payer may have several amounts in a day."""
    snapshot, book = reader.snapshot, terms_of(reader.snapshot, month)
    zone, idle = snapshot.billing.zone, (closed_months(snapshot).get(month) or snapshot.billing).idle

    def terms_if_local(day: date, payer: Payer, node: str | None) -> Terms:
        scope = Scope(payer.provider or "", payer.model or "", payer.tenant, node)
        return book.of_calls(scope, to_microseconds(datetime.combine(day, time.max, zone)), local=True)

    charged, keys = [], [*Payer._fields, *["node"] * book.prices_by_node]
    for row in totals(reader, Selection(book.period), keys, "day", ["cost"]).to_pylist():
        day, payer = row["bucket"].astimezone(zone).date(), Payer(row["tenant"], row["provider"], row["model"])
        charged.append((day, payer, terms_if_local(day, payer, row.get("node")), row["cost"]))

    # Reading the split of GPU time is the slow part, and is of no use where all calls go by price.
    on_gpus = set()
    if any(terms.basis == "gpu_cost" for _, _, terms, _ in charged):
        for share in node_shares(reader, book.period, daily=True):
            if share.day and share.payer.tenant:
                on_gpus.add(share.payer)
                if (terms := terms_if_local(share.day, share.payer, share.node)).basis == "gpu_cost":
                    picos = share.picos + share.idle_picos * (idle == "share")
                    yield share.day, share.payer, _marked_up(from_picos(picos), terms)
    for day, payer, terms, cost in charged:
        if terms.basis != "gpu_cost" or not (payer in on_gpus or payer.provider == LOCAL_PROVIDER):
            yield day, payer, _marked_up(cost, terms)


def _marked_up(amount: Decimal, terms: Terms) -> Decimal:
    return amount * (1 + terms.markup_percent / 100)
