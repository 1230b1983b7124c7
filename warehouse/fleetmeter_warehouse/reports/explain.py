"""Why a month's amount due differs from the month before's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fractions import Fraction

import pyarrow as pa

from fleetmeter_core.errors import Conflict
from fleetmeter_core.events.finance import Line, Payer
from fleetmeter_core.variance import Purchase, effects, rounded
from fleetmeter_warehouse.reports.forecast import GROUPS
from fleetmeter_warehouse.reports.formats import money_type
from fleetmeter_warehouse.reports.reader import Answer, Reader
from fleetmeter_warehouse.reports.selection import parse_list
from fleetmeter_warehouse.reports.statements.breakdown import whole_lines
from fleetmeter_warehouse.reports.statements.cents import cent_picos, scaled
from fleetmeter_warehouse.reports.statements.rows import Metered, cents_of, shown_parts
from fleetmeter_warehouse.reports.statements.statement import Statement, month_after, parse_month, statement

# The first, with all up to the last, adds up to the last.
AMOUNTS = ("month_before", "volume", "mix", "rate", "adjustments", "corrections", "amount_due")


@dataclass
class _Bought:
    """What one payer has on one statement. Amounts are in cents."""

    purchases: dict[str, Purchase] = field(default_factory=lambda: defaultdict(Purchase))
    cents: Counter[str] = field(default_factory=Counter)
    tokens: int = 0


def explain(reader: Reader, month: str, tenant: str | None = None, by: str = "tenant") -> Answer:
    """Both amounts due are those of the statements."""
    keys, earlier = parse_list("by", by, GROUPS), statement(reader, month_after(parse_month(month), -1))
    later = statement(reader, month)
    if earlier.closing.currency != later.closing.currency:
        raise Conflict(f"{month} is in {later.closing.currency}, and the month before in {earlier.closing.currency}.")
    places = max(earlier.closing.places, later.closing.places)
    before, now = _bought(earlier, tenant, places), _bought(later, tenant, places)
    volumes_before, volumes = _volumes(before), _volumes(now)

    sums, total = defaultdict[tuple[str | None, ...], Counter[str]](Counter), Counter[str]()
    for payer in {*before, *now}:
        old, new = before[payer], now[payer]
        pairs = [(old.purchases[meter], new.purchases[meter]) for meter in {*old.purchases, *new.purchases}]
        exact = effects(pairs, volumes_before[payer.tenant], volumes[payer.tenant])
        cents = rounded(exact, new.cents["usage"] - old.cents["usage"])._asdict()
        cents |= {name: new.cents[name] - old.cents[name] for name in ("adjustments", "corrections")}
        cents |= {"month_before": old.cents.total(), "amount_due": new.cents.total()}
        sums[tuple(getattr(payer, key) for key in keys)].update(cents)
        total.update(cents)

    def largest_change_first(group: tuple[str | None, ...]) -> tuple[int, list[str]]:
        return -abs(sums[group]["amount_due"] - sums[group]["month_before"]), [name or "" for name in group]

    rows = [
        dict(zip(keys, group, strict=True)) | {name: scaled(sums[group][name], places) for name in AMOUNTS}
        for group in sorted(sums, key=largest_change_first)
        if any(sums[group].values())
    ]
    schema = pa.schema({**dict.fromkeys(keys, pa.string()), **dict.fromkeys(AMOUNTS, money_type(places))})
    extras = {"month": month, "currency": later.closing.currency, "ended": later.closing.until <= datetime.now(UTC)}
    totals = {name: str(scaled(total[name], places)) for name in AMOUNTS}
    return Answer(pa.Table.from_pylist(rows, schema), extras | {"total": totals})


def _bought(stated: Statement, tenant: str | None, places: int) -> defaultdict[Payer, _Bought]:
    found, scale = defaultdict[Payer, _Bought](_Bought), 10 ** (places - stated.closing.places)
    lines = whole_lines(stated)
    chosen = [part for part in lines.parts if tenant in (None, part.line.payer.tenant)]
    for line, *_ in shown_parts(lines._replace(parts=chosen), None):
        kind = "corrections" if line.month != stated.closing.month else "adjustments" if line.terms.entry else "usage"
        bought, cents = found[line.payer], cents_of(line)["amount_due"] * scale
        bought.cents[kind] += cents
        if kind == "usage":
            bought.tokens += line.figures.input_tokens + line.figures.output_tokens
            for meter, purchase in _purchases(line, cents, places):
                quantity, amount = bought.purchases[meter]
                bought.purchases[meter] = Purchase(quantity + purchase.quantity, amount + purchase.amount)
    return found


def _purchases(line: Line, cents: int, places: int) -> list[tuple[str, Purchase]]:
    """Before rounding where the line has rates, so that rates which did not change have no effect at all."""
    if line.terms.basis != "price" or not all(rate.valid_from for rate, _ in line.metered):
        # GPU cost, and a cost that the provider reported, have no rates but that for each token.
        return [("tokens", Purchase(line.figures.input_tokens + line.figures.output_tokens, Fraction(cents)))]
    marked_up = (1 + Fraction(line.terms.markup_percent) / 100) * cent_picos(0) / cent_picos(places)
    return [
        (rate.meter, Purchase(quantity, Fraction(Metered.of(rate.meter, quantity, rate.picos).amount) * marked_up))
        for rate, quantity in line.metered
    ]


def _volumes(bought: dict[Payer, _Bought]) -> Counter[str | None]:
    volumes = Counter[str | None]()
    for payer, own in bought.items():
        volumes[payer.tenant] += own.tokens
    return volumes
