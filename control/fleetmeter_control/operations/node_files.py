"""Nodes' costs from a file."""

from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from typing import Annotated, Any

import msgspec

from fleetmeter_control.operation import FINANCE, operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_control.upload import Upload
from fleetmeter_core.errors import Conflict, FleetmeterError
from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.fields import doc
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import record_at, timelines
from fleetmeter_core.node_costs import bill_records, depreciation, lifetime_months, overlaid
from fleetmeter_core.text import counted, money_text
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Selection
lazy from fleetmeter_producers.imports.fields import LINE
lazy from fleetmeter_producers.imports.node_costs import COSTS, NODE_TAG, CloudBill, RateSheet, open_node_costs
lazy from fleetmeter_producers.imports.source import Source

_LISTED_MAX = 5
_UNSIZED = "Taken to have 1 GPU, unless you give --set gpus=N"


class NodeCostsImported(msgspec.Struct):
    nodes: list[str]
    stored: Annotated[list[NodeCost], doc("The records that the books did not have")]
    notes: list[str]


@operation("POST /v1/node-costs/import", roles=FINANCE, dry_runs=True)
def import_node_costs(writer: LedgerWriter, *, file: Upload) -> NodeCostsImported:
    """Record nodes' costs from a sheet of rates, or from a cloud's bill in FOCUS.

    All of the file is stored, or none of it. The same file again changes nothing.
    """
    source, snapshot = file.source, writer.snapshot
    opened = open_node_costs(source, file.layout(snapshot.billing))
    if isinstance(opened, CloudBill):
        records, notes = _from_bill(writer, source, opened)
    else:
        records, notes = _from_sheet(snapshot, source, opened)
        notes += near_misses(writer.ledger, "node", (record.node for record in records))
    standing = {(it.node, it.valid_from): it.decision for line in _timelines(snapshot).values() for it in line}
    new = [record for record in records if standing.get((record.node, record.valid_from)) != record.decision]
    if new and not writer.dry_run:
        new = [event for event in writer.store_changes(new).controls if isinstance(event, NodeCost)]
    return NodeCostsImported(sorted({record.node for record in records}), new, notes)


def _from_sheet(snapshot: Snapshot, source: Source, sheet: RateSheet) -> tuple[list[NodeCost], list[str]]:
    found: dict[tuple[str, datetime], tuple[int, NodeCost]] = {}
    stored, gpus, unsized = _timelines(snapshot), dict[str, float](), []
    for row in sorted(sheet.rows(), key=lambda row: row["valid_from"]):
        node = row["node"]
        if "gpus" not in row and node not in gpus and node not in stored:
            unsized.append(node)
        gpus[node] = row.get("gpus", gpus.get(node) or _gpus_at(stored.get(node, []), row["valid_from"]))
        try:
            record = _sheet_record(snapshot, row, gpus[node])
        except (ValueError, FleetmeterError) as error:
            raise source.refusal(f"line {row[LINE]}: {str(error).rstrip('.')}. Nothing was stored.") from None
        line, first = found.setdefault((node, record.valid_from), (row[LINE], record))
        if first.decision != record.decision:
            raise source.refusal(f"lines {line} and {row[LINE]} give two costs for one node and date.")
    if not found:
        raise source.refusal("there is no cost below the header.")
    notes = [*_listed("Columns left out", sheet.unread_columns), *_listed(_UNSIZED, unsized)]
    return [record for _, record in found.values()], notes


def _sheet_record(snapshot: Snapshot, row: dict[str, Any], gpus: float) -> NodeCost:
    billing, since, until = snapshot.billing, row["valid_from"], row.get("valid_until")
    if (currency := row.get("currency", billing.currency).upper()) != billing.currency:
        raise ValueError(f"the cost is in {currency}, and the books are in {billing.currency}")
    if len(given := [name for name in COSTS if name in row]) != 1:
        raise ValueError(f"a row needs exactly one of {', '.join(COSTS)}")
    cost = {name: row[name] for name in given}
    if "per_node_hour" in cost:
        cost = {"per_gpu_hour": round(row["per_node_hour"] / Decimal(str(gpus or 1)), MONEY_PLACES).normalize()}
    elif "purchase_price" in cost:
        months = lifetime_months(row.get("lifetime") or f"{row.get('lifetime_months')}m")
        per_month, end = depreciation(row["purchase_price"], months, since, billing.zone)
        cost, until = {"per_month": per_month}, min(end, until or end)
    return checked(NodeCost, node=row["node"], gpus=_whole(gpus), valid_from=since, valid_until=until, **cost)


def _from_bill(writer: LedgerWriter, source: Source, bill: CloudBill) -> tuple[list[NodeCost], list[str]]:
    snapshot, stored = writer.snapshot, _timelines(writer.snapshot)
    with Reader(Database(writer.ledger)) as reader:
        nodes = {*totals(reader, Selection(), ["node"], None, ["calls"])["node"].to_pylist(), *stored}
    found = bill.charges(nodes, cache(partial(_exchange_rate, snapshot)))
    others = _costliest_first(found.other_resources, found.currency)
    if not found.charges:
        remedy = f"Tag its machines {NODE_TAG}=NAME, or give --map node=COLUMN for a file that has only nodes."
        raise source.refusal(" ".join(["no resource has a node's name.", remedy, *_listed("It has", others)]))
    records, make = [], partial(checked, NodeCost)
    for node, charges in found.charges.items():
        timeline = stored.get(node, [])
        gpus = _whole(found.gpus.get(node) or _gpus_at(timeline, min(charge.since for charge in charges)))
        try:
            own = [make(**fields) for fields in bill_records(node, gpus, charges, snapshot.billing.zone)]
        except FleetmeterError as error:
            raise source.refusal(f"{node}: {error} Nothing was stored.") from None
        records += overlaid(timeline, own, make)
    unsized = [node for node in found.charges if node not in found.gpus and node not in stored]
    return records, [
        *_listed(_UNSIZED, unsized),
        *_left_out(f"{counted(len(others), 'resource')} with no node's name", found.other_resources, found.currency),
        *_left_out("the nodes' charges that are not for use", found.other_charges, found.currency),
    ]


def _exchange_rate(snapshot: Snapshot, currency: str, at: datetime) -> Fraction:
    if (picos := snapshot.price_book.exchange_picos(currency, at)) is None:
        raise Conflict(f"The bill is in {currency}. First give a rate: fleetmeter fx {currency} RATE --from {at:%F}.")
    return Fraction(picos, 10**MONEY_PLACES)


def _timelines(snapshot: Snapshot) -> dict[str, list[NodeCost]]:
    return {node: timeline for (node,), timeline in timelines(snapshot.controls(NodeCost)).items()}


def _gpus_at(timeline: list[NodeCost], at: datetime) -> float:
    return (record_at(timeline, at) or timeline[-1]).gpus if timeline else 1


def _whole(gpus: float) -> float:
    return int(gpus) if gpus == int(gpus) else gpus


def _left_out(what: str, amounts: dict[str, Decimal], currency: str) -> list[str]:
    total = money_text(sum(amounts.values(), Decimal(0)), currency)
    return _listed(f"Left out {total} {currency} for {what}", _costliest_first(amounts, currency))


def _costliest_first(amounts: dict[str, Decimal], currency: str) -> list[str]:
    names = sorted(amounts, key=amounts.__getitem__, reverse=True)
    return [f"{name} ({money_text(amounts[name], currency)})" for name in names]


def _listed(heading: str, names: list[str]) -> list[str]:
    more = " and more" * (len(names) > _LISTED_MAX)
    return [f"{heading}: {', '.join(names[:_LISTED_MAX])}{more}."] if names else []
