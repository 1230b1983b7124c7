"""What a month would have wrong if it were closed now."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import msgspec
import pyarrow as pa

from fleetmeter_core.events.fields import doc
from fleetmeter_core.events.finance import Closing, NodeCost
from fleetmeter_core.history import periods, timelines
from fleetmeter_core.price_book import Scope
from fleetmeter_core.text import counted
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.gaps import gaps_in
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.statements.statement import terms_of
from fleetmeter_warehouse.sql import render

# Estimates count as large above this part of a tenant's tokens.
ESTIMATED_PERCENT_MAX = 5

_TENANTS_NAMED = 5
_COSTED = pa.schema({"node": pa.string(), "from_us": pa.int64(), "to_us": pa.int64(), "whole_month": pa.bool_()})

Kind = Literal["no_price", "no_node_cost", "no_times", "no_gpu_time", "gap", "estimates", "unshared_overhead"]


class Doubt(msgspec.Struct):
    kind: Kind
    text: Annotated[str, doc("What is wrong, for whom, and what mends it")]


_TEXTS: dict[Kind, str] = {
    "no_price": "{subject} has no price, so nothing is due for {calls}. Set one with `fleetmeter provider model`.",
    "no_node_cost": "Node {subject} has no cost, so nothing is due for {calls}. Set one with `fleetmeter node`.",
    "no_times": "On {subject}, no sent_at is known for {calls}, so their time costs nothing. Import them with their "
    "times, or price their tokens with `fleetmeter provider model`.",
    "no_gpu_time": "{subject} got no GPU time, so nothing is due for {calls}. Other servers may have all of its node's "
    "GPUs: see `fleetmeter node`.",
}

# For each kind and what it is about, each tenant's calls.
type Found = defaultdict[tuple[Kind, str], Counter[str]]


def doubts(reader: Reader, closing: Closing) -> list[Doubt]:
    found: Found = defaultdict(Counter)
    uncosted = _find_in_calls(reader, closing, found)
    _find_in_lines(closing, found, uncosted)
    return [
        *(Doubt(kind, _TEXTS[kind].format(subject=it, calls=_calls(found[kind, it]))) for kind, it in sorted(found)),
        *(Doubt("gap", str(gap)) for gap in gaps_in(reader.snapshot, closing.since, closing.until)),
        *_estimates(closing),
        *(
            Doubt("unshared_overhead", f"No tenant owes anything, so none shares the overhead {line.terms.entry}.")
            for line in closing.lines
            if line.terms.entry and not line.payer.tenant and line.figures.added_cents > 0
        ),
    ]


def _find_in_calls(reader: Reader, closing: Closing, found: Found) -> set[tuple[str, str, str]]:
    """Returns the tenants and models of the calls that it found."""
    snapshot, payers = reader.snapshot, set()
    book, source = terms_of(snapshot, closing.month), template("statements/doubtful_calls")
    sql = render(source, snapshot, closing.since, closing.until, in_range=book.period.sql(), stretch=book.stretch_sql())
    costed = pa.Table.from_pylist(list(_costed(snapshot, closing)), _COSTED)
    for row in reader.fetch(sql, costed=costed).to_pylist():
        scope = Scope(row["provider"], row["model"], row["tenant"], row["node"])
        price = snapshot.price_book.price_at(scope, row["last_ended_at"])
        by_gpu_cost = book.of_calls(scope, row["stretch_us"], local=row["local"]).basis == "gpu_cost"
        if by_gpu_cost or (row["untimed"] and price and price.per_second):
            found["no_times" if row["untimed"] else "no_node_cost", row["node"]][row["tenant"]] += row["calls"]
            payers.add((row["tenant"], row["provider"], row["model"]))
    return payers


def _find_in_lines(closing: Closing, found: Found, explained: set[tuple[str, str, str]]) -> None:
    for month, payer, figures, metered, terms in closing.lines:
        if month != closing.month or not (payer.tenant and payer.model):
            continue
        model = f"{payer.provider}/{payer.model}"
        # Local calls that go by price and have none are charged at rates of 0, which no record set.
        lacks_price = metered and not figures.charges_picos and not any(rate.valid_from for rate, _ in metered)
        lacks_gpus = figures.microseconds and figures.output_tokens and not figures.gpu_microseconds
        if terms.basis == "price" and (figures.unpriced_calls or lacks_price):
            found["no_price", model][payer.tenant] += figures.unpriced_calls or figures.calls
        elif terms.basis == "gpu_cost" and lacks_gpus and payer not in explained:
            found["no_gpu_time", model][payer.tenant] += figures.calls


def _estimates(closing: Closing) -> Iterator[Doubt]:
    estimated, tokens = Counter[str | None](), Counter[str | None]()
    for line in (line for line in closing.lines if line.month == closing.month):
        estimated[line.payer.tenant] += line.figures.estimated_tokens
        tokens[line.payer.tenant] += line.figures.input_tokens + line.figures.output_tokens
    for tenant, count in estimated.items():
        if 100 * count > ESTIMATED_PERCENT_MAX * tokens[tenant]:
            share = f"{count / tokens[tenant]:.0%} of {tenant}'s tokens ({count:,})"
            yield Doubt("estimates", f"{share} are estimates, as their server gave no count.")


def _costed(snapshot: Snapshot, closing: Closing) -> Iterator[dict[str, object]]:
    """Each unbroken time in which a node had a cost."""
    since_us, until_us = to_microseconds(closing.since), to_microseconds(closing.until)
    for (node,), timeline in timelines(snapshot.controls(NodeCost)).items():
        spans: list[tuple[int, int]] = []
        for cost, until in periods(timeline):
            from_us, to_us = to_microseconds(cost.valid_from), to_microseconds(until) if until else 2**62
            spans.append((spans.pop()[0] if spans and spans[-1][1] == from_us else from_us, to_us))
        for from_us, to_us in spans:
            whole_month = from_us <= since_us and until_us <= to_us
            yield {"node": node, "from_us": from_us, "to_us": to_us, "whole_month": whole_month}


def _calls(by_tenant: Mapping[str, int]) -> str:
    """Such as `12 calls of acme, beta`."""
    names = sorted(by_tenant, key=lambda tenant: (-by_tenant[tenant], tenant))
    more = f" and {len(names) - _TENANTS_NAMED:,} more" * (len(names) > _TENANTS_NAMED)
    return f"{counted(sum(by_tenant.values()), 'call')} of {', '.join(names[:_TENANTS_NAMED])}{more}"
