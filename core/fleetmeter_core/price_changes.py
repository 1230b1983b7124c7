"""From what someone says about a price to whole records: what is left out keeps its value."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal, InvalidOperation
from itertools import takewhile
from typing import Any

from msgspec.structs import asdict

from fleetmeter_core.events.prices import ALWAYS, RATES, Conditions, Price, Tier, rates_in
from fleetmeter_core.history import began_when_made
from fleetmeter_core.price_book import PriceBook, Scope

_NO_RATES: dict[str, Any] = {**dict.fromkeys((*RATES, "other_rates", "listed_in")), "tiers": ()}
_CHARGING_FIELDS = (*_NO_RATES, "currency", "layered")
_DESCRIBING_FIELDS = ("capabilities", "context_window", "same_as")
_FIELDS = (*_CHARGING_FIELDS, *_DESCRIBING_FIELDS)


@dataclass(frozen=True)
class PriceChange:
    scope: Scope
    # None is from now on.
    valid_from: datetime | None
    # By the name of any rate, or of a field of `Price`. None takes a rate away.
    stated: Mapping[str, Any]
    # Makes the stated rates, and a stated `multiplier`, those of a tier.
    conditions: Conditions = ALWAYS
    # It only prices what had no price, so the later records that have rates stay just as they are.
    fills_gap: bool = False

    @property
    def charges(self) -> bool:
        return any(name.startswith("per_") or name in ("other_rates", "multiplier") for name in self.stated)


def records_for(changes: Iterable[PriceChange], book: PriceBook, now: datetime) -> list[Price]:
    """The records to store, with none for what the book already says. Raises ValueError for an impossible price."""
    working = PriceBook((price for history in book.histories.values() for price in history), currency=book.currency)
    # A wider scope goes first, since a tier of a narrower one may rest on it.
    for change in sorted(changes, key=lambda c: (c.valid_from or now, -c.scope.count(None), c.conditions.rank)):
        history = {price.valid_from: price for price in working.histories.get(change.scope, [])}
        history |= {price.valid_from: price for price in _revised(change, change.valid_from or now, working)}
        working.histories[change.scope] = [history[start] for start in sorted(history)]

    def is_news(scope: Scope, price: Price) -> bool:
        compared = _FIELDS if price.valid_from == now else (*_FIELDS, "valid_from", "kept")
        return _values(price, compared) != _values(book.record_at(scope, price.valid_from), compared)

    return [price for scope, history in working.histories.items() for price in history if is_news(scope, price)]


def charges_alike(one: Price, other: Price) -> bool:
    return _values(one, _CHARGING_FIELDS) == _values(other, _CHARGING_FIELDS)


def capabilities_in(text: str) -> tuple[str, ...]:
    return () if text.lower() == "none" else tuple(dict.fromkeys(re.findall(r"[^\s,;]+", text)))


def rates_text(rates: Mapping[str, Decimal] | None) -> str | None:
    """Several rates in one cell of a price list."""
    return " ".join(f"{name}={rate:f}" for name, rate in sorted((rates or {}).items())) or None


def parse_rates(text: str) -> dict[str, Decimal]:
    """The reverse of `rates_text`. Raises ValueError."""
    rates = {}
    for pair in text.split():
        name, _, amount = pair.partition("=")
        if name in rates:
            raise ValueError(f"other_rates has {name[:80]} twice")
        try:
            rates[name] = Decimal(amount)
        except InvalidOperation:
            raise ValueError(f"{pair[:80]!r} in other_rates is not like per_thousand_web_searches=10.5") from None
    return rates


def _revised(change: PriceChange, start: datetime, book: PriceBook) -> Iterator[Price]:
    """The change's own record, and the later ones, which follow it in whatever they had only kept."""
    scope = change.scope
    later = [price for price in book.histories.get(scope, []) if price.valid_from > start]
    current = book.record_at(scope, start)
    # Back-dating a scope's first record keeps that record's values, but a description alone moves no price.
    base = current or next(iter(later), None)
    values = _values(base, _FIELDS if current or change.charges or not change.stated else _DESCRIBING_FIELDS)
    stated = _implied(change, base, book.currency)
    stated |= _as_fields(change, values | stated)
    unstated = current.kept if current and current.valid_from == start else _FIELDS
    record = _record(scope, start, values | stated, [name for name in unstated if name not in stated])
    if change.conditions != ALWAYS and not any(map(rates_in, (record, *book.prices_at(scope, start)))):
        calls = "short prompts" if change.conditions.above_input_tokens is not None else "ordinary calls"
        raise ValueError(f"{scope.model} needs a price for {calls} before one for {change.conditions.text}")
    yield record
    following = set(stated)
    for price in takewhile(lambda price: not (change.fills_gap and price.has_rates), later):
        # A record that lies ahead only because a clock was fast must not undo a change that is made after it.
        kept = _FIELDS if change.valid_from is None and began_when_made(price) else _kept(price)
        following &= set(kept)
        if "currency" not in kept and price.currency != record.currency:
            following -= set(_CHARGING_FIELDS)
        yield _record(scope, price.valid_from, _values(price, _FIELDS) | _values(record, following), kept)


def _kept(price: Price) -> tuple[str, ...]:
    """A description that was stored before prices had layers does not name all the fields that it kept."""
    if price.layered or not {*RATES, "tiers"} <= set(price.kept):
        return price.kept
    return tuple(name for name in _FIELDS if name in price.kept or name in _CHARGING_FIELDS)


def _implied(change: PriceChange, base: Price | None, books_currency: str) -> dict[str, Any]:
    """The fields that follow from stating a rate."""
    if not change.charges:
        if "currency" in change.stated:
            raise ValueError("a currency needs the rates that are in it")
        return {}
    implied: dict[str, Any] = {"layered": True}
    if change.conditions == ALWAYS and not change.stated.keys().isdisjoint(RATES):
        implied["listed_in"] = None
    before = base.currency if base and base.has_rates else None
    if "currency" in change.stated:
        currency = change.stated["currency"]
        implied["currency"] = None if currency == books_currency else currency
        # No rate can be kept from a record in another currency.
        return (_NO_RATES if implied["currency"] != before else {}) | implied
    if any(rate is not None for name, rate in change.stated.items() if name.startswith("per_")):
        if before:
            raise ValueError(
                f"the price of {change.scope.text} is in {before}, so name the currency of these rates with --currency"
            )
        implied["currency"] = None
    return implied


def _as_fields(change: PriceChange, values: Mapping[str, Any]) -> dict[str, Any]:
    """What the change states, as fields of a record that has these values so far."""
    stated = {name: value for name, value in change.stated.items() if name != "currency"}
    if change.conditions == ALWAYS:
        if "multiplier" in stated:
            raise ValueError("a multiplier needs a service tier, a region, hours or a prompt length")
        fields = _with_other_rates(stated, values.get("other_rates"))
        return fields | ({"other_rates": fields["other_rates"] or None} if "other_rates" in fields else {})
    own = {name: stated.pop(name) for name in list(stated) if name.startswith("per_") or name in Tier.__struct_fields__}
    if "per_second" in own:
        stated["per_second"] = own.pop("per_second")
    if not own:
        raise ValueError(f"a tier ({change.conditions.text}) needs a rate for tokens, or a multiplier")
    tiers = {tier.conditions: tier for tier in values.get("tiers", ())}
    before = tiers.get(change.conditions) or Tier(**change.conditions._asdict())
    tiers[change.conditions] = Tier(**asdict(before) | _with_other_rates(own, before.other_rates))
    rated = (tier for tier in tiers.values() if rates_in(tier) or tier.multiplier is not None)
    return stated | {"tiers": tuple(sorted(rated, key=lambda tier: tier.conditions.rank))}


def _with_other_rates(stated: Mapping[str, Any], before: Mapping[str, Decimal] | None) -> dict[str, Any]:
    """Moves the rates that have no field of their own into `other_rates`."""
    others = {name: rate for name, rate in stated.items() if name.startswith("per_") and name not in RATES}
    fields = {name: value for name, value in stated.items() if name not in others}
    if others:
        merged = {**fields.get("other_rates", before or {}), **others}
        fields["other_rates"] = {name: rate for name, rate in sorted(merged.items()) if rate is not None}
    return fields


def _record(scope: Scope, valid_from: datetime, values: dict[str, Any], kept: Iterable[str]) -> Price:
    return Price(**scope._asdict(), valid_from=valid_from, kept=tuple(kept), **values)


def _values(price: Price | None, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(price, name) for name in names} if price else {}
