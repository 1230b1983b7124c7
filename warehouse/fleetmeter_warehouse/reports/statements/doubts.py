"""What a month would have wrong if it were closed now."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pyarrow as pa

from fleetmeter_core.events.fields import doc
from fleetmeter_core.events.finance import Closing, Line, NodeCost, Payer
from fleetmeter_core.history import periods, timelines
from fleetmeter_core.price_book import Scope
from fleetmeter_core.text import counted
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.gpu.layout import END_OF_TIME_US
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.gaps import gaps_in
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.statement import terms_of
from fleetmeter_warehouse.reports.statements.tally import MonthSums
from fleetmeter_warehouse.sql import literal, render

# Estimates count as large above this part of a tenant's tokens.
ESTIMATED_PERCENT_MAX = 5

_TENANTS_NAMED = 5
_COSTED = pa.schema({"node": pa.string(), "from_us": pa.int64(), "to_us": pa.int64()})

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


class _Finding(NamedTuple):
    kind: Kind
    # A model or a node.
    subject: str
    payer: Payer
    calls: int


def doubts(reader: Reader, closing: Closing) -> list[Doubt]:
    findings = list(_doubtful_calls(reader, closing))
    findings += _lines_without_gpu_time(closing, {finding.payer for finding in findings})
    found = defaultdict[tuple[Kind, str], Counter[str]](Counter)
    for kind, subject, payer, calls in findings:
        found[kind, subject][str(payer.tenant)] += calls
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


def _doubtful_calls(reader: Reader, closing: Closing) -> Iterator[_Finding]:
    snapshot, book = reader.snapshot, terms_of(reader.snapshot, closing.month)
    parts = {"in_range": book.period.sql(), "stretch": book.stretch_sql()}
    lines, costed = [line for line in closing.lines if line.month == closing.month], list(_costed(snapshot))
    # Each of these that is false spares a pass over the month's calls.
    parts["all_by_price"] = str(closing.local_calls == "price")
    parts["any_unpriced"] = str(any(line.figures.unpriced_calls for line in lines))
    parts["any_untimed"] = str(any(MonthSums.of(reader, book).charges["untimed_calls"].to_pylist()))
    nodes = _uncosted_nodes(reader, book.period, lines, costed)
    parts["on_uncosted_node"] = f"node IN ({', '.join(map(literal, nodes))})" if nodes else "false"
    sql = render(template("statements/doubtful_calls"), snapshot, closing.since, closing.until, **parts)
    for row in reader.fetch(sql, costed=pa.Table.from_pylist(costed, _COSTED)).to_pylist():
        scope, kind = Scope(row["provider"], row["model"], row["tenant"], row["node"]), row["kind"]
        price = snapshot.price_book.price_at(scope, row["first_ended_at"])
        by_gpu_cost = book.of_calls(scope, row["stretch_us"], local=row["local"]).basis == "gpu_cost"
        payer = Payer(row["tenant"], scope.provider, scope.model)
        if kind in ("no_price", "free"):
            if not by_gpu_cost and not (kind == "free" and price):
                yield _Finding("no_price", f"{scope.provider}/{scope.model}", payer, row["calls"])
        elif by_gpu_cost or (kind == "no_times" and price and price.per_second):
            yield _Finding(kind, row["node"], payer, row["calls"])


def _lines_without_gpu_time(closing: Closing, explained: set[Payer]) -> Iterator[_Finding]:
    for month, payer, figures, _, terms in closing.lines:
        worked = month == closing.month and figures.microseconds and figures.output_tokens
        if worked and terms.basis == "gpu_cost" and not figures.gpu_microseconds and payer not in explained:
            yield _Finding("no_gpu_time", f"{payer.provider}/{payer.model}", payer, figures.calls)


def _estimates(closing: Closing) -> Iterator[Doubt]:
    estimated, tokens = Counter[str | None](), Counter[str | None]()
    for line in (line for line in closing.lines if line.month == closing.month):
        estimated[line.payer.tenant] += line.figures.estimated_tokens
        tokens[line.payer.tenant] += line.figures.input_tokens + line.figures.output_tokens
    for tenant, count in estimated.items():
        if 100 * count > ESTIMATED_PERCENT_MAX * tokens[tenant]:
            share = f"{count / tokens[tenant]:.0%} of {tenant}'s tokens ({count:,})"
            yield Doubt("estimates", f"{share} are estimates, as their server gave no count.")


def _uncosted_nodes(
    reader: Reader, period: TimeRange, lines: Iterable[Line], costed: Iterable[Mapping[str, Any]]
) -> set[str]:
    """Those that ran a model which is due at its GPU cost, and lack a cost for some of the period."""
    assert period.since and period.until
    since_us, until_us = to_microseconds(period.since), to_microseconds(period.until)
    models = {(line.payer.provider, line.payer.model) for line in lines if line.terms.basis == "gpu_cost"}
    ran = totals(reader, Selection(period), ["node", "provider", "model"], None, ["calls"]).to_pylist()
    nodes = {row["node"] for row in ran if (row["provider"], row["model"]) in models}
    return nodes - {span["node"] for span in costed if span["from_us"] <= since_us and until_us <= span["to_us"]}


def _costed(snapshot: Snapshot) -> Iterator[dict[str, object]]:
    """Each unbroken time in which a node had a cost."""
    for (node,), timeline in timelines(snapshot.controls(NodeCost)).items():
        spans: list[tuple[int, int]] = []
        for cost, until in periods(timeline):
            from_us, to_us = to_microseconds(cost.valid_from), to_microseconds(until) if until else END_OF_TIME_US
            spans.append((spans.pop()[0] if spans and spans[-1][1] == from_us else from_us, to_us))
        for from_us, to_us in spans:
            yield {"node": node, "from_us": from_us, "to_us": to_us}


def _calls(by_tenant: Mapping[str, int]) -> str:
    """Such as `12 calls of acme, beta`."""
    names = sorted(by_tenant, key=lambda tenant: (-by_tenant[tenant], tenant))
    more = f" and {len(names) - _TENANTS_NAMED:,} more" * (len(names) > _TENANTS_NAMED)
    return f"{counted(sum(by_tenant.values()), 'call')} of {', '.join(names[:_TENANTS_NAMED])}{more}"
