"""From what someone says about a price to whole records: what is left out keeps its value."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from fleetmeter_core.events.prices import RATES, TOKEN_RATES, Price, Tier
from fleetmeter_core.history import began_when_made
from fleetmeter_core.price_book import PriceBook, Scope

_CHARGING_FIELDS = (*RATES, "tiers")
_DESCRIBING_FIELDS = ("capabilities", "context_window")
_FIELDS = (*_CHARGING_FIELDS, *_DESCRIBING_FIELDS)


@dataclass(frozen=True)
class PriceChange:
    scope: Scope
    # None is from now on.
    valid_from: datetime | None
    # By the name of a field of `Price`. None takes a rate away.
    stated: Mapping[str, Any]
    # Makes the stated token rates those of a long-context tier.
    above_input_tokens: int | None = None
    # It only prices what had no price, so the later records that have rates stay just as they are.
    fills_gap: bool = False

    @property
    def charges(self) -> bool:
        return any(name in self.stated for name in RATES)


def records_for(changes: Iterable[PriceChange], book: PriceBook, now: datetime) -> list[Price]:
    """The records to store, with none for what the book already says. Raises ValueError for an impossible price."""
    standing = [price for history in book.histories.values() for price in history]
    working = PriceBook(standing)
    # A wider scope goes first, since a narrower one starts from it.
    for change in sorted(changes, key=lambda c: (c.valid_from or now, -c.scope.count(None), c.above_input_tokens or 0)):
        history = {price.valid_from: price for price in working.histories.get(change.scope, [])}
        history |= {price.valid_from: price for price in _revised(change, change.valid_from or now, working)}
        working.histories[change.scope] = [history[start] for start in sorted(history)]
    known = set(map(_terms, standing))

    def is_news(scope: Scope, price: Price) -> bool:
        if price.valid_from == now and (current := book.record_at(scope, now)):
            return _values(price, _FIELDS) != _values(current, _FIELDS)
        return _terms(price) not in known

    return [price for scope, history in working.histories.items() for price in history if is_news(scope, price)]


def charges_alike(one: Price, other: Price) -> bool:
    return _values(one, _CHARGING_FIELDS) == _values(other, _CHARGING_FIELDS)


def capabilities_in(text: str) -> tuple[str, ...]:
    return () if text.lower() == "none" else tuple(dict.fromkeys(re.findall(r"[^\s,;]+", text)))


def _revised(change: PriceChange, start: datetime, book: PriceBook) -> Iterator[Price]:
    """The change's own record, and the later ones, which follow it in whatever they had only kept."""
    scope = change.scope
    later = [price for price in book.histories.get(scope, []) if price.valid_from > start]
    current = book.record_at(scope, start)
    # Back-dating a scope's first record keeps that record's values, but a description alone moves no price.
    base = current or next(iter(later), None)
    values = _values(base, _FIELDS if current or change.charges or not change.stated else _DESCRIBING_FIELDS)
    # Without the wider scope's rates, a tenant's own input rate would make its output free.
    borrows = change.charges and not (base and base.has_rates)
    borrowed = _values(book.price_at(scope, start), _CHARGING_FIELDS) if borrows else {}
    stated = _with_tier(change, (values | borrowed).get("tiers", ()))
    unstated = current.kept if current and current.valid_from == start else _FIELDS
    record = _record(scope, start, values | borrowed | stated, [name for name in unstated if name not in stated])
    if change.above_input_tokens is not None and not record.has_rates:
        raise ValueError(f"{scope.model} needs a price for short prompts before one for long prompts")
    yield record
    following = {*borrowed, *stated}
    for price in takewhile(lambda price: not (change.fills_gap and price.has_rates), later):
        # A record that lies ahead only because a clock was fast must not undo a change that is made after it.
        kept = _FIELDS if change.valid_from is None and began_when_made(price) else price.kept
        following &= set(kept)
        yield _record(scope, price.valid_from, _values(price, _FIELDS) | _values(record, following), kept)


def _with_tier(change: PriceChange, tiers: tuple[Tier, ...]) -> dict[str, Any]:
    stated, threshold = dict(change.stated), change.above_input_tokens
    if threshold is None:
        return stated
    by_threshold = {tier.above_input_tokens: tier for tier in tiers}
    rates = {name: stated.pop(name) for name in TOKEN_RATES if name in stated}
    if not rates:
        raise ValueError("a long-context tier needs a rate for tokens")
    by_threshold[threshold] = replace(by_threshold.get(threshold, Tier(above_input_tokens=threshold)), **rates)
    rated = (
        tier for _, tier in sorted(by_threshold.items()) if tier != Tier(above_input_tokens=tier.above_input_tokens)
    )
    return stated | {"tiers": tuple(rated)}


def _record(scope: Scope, valid_from: datetime, values: dict[str, Any], kept: Iterable[str]) -> Price:
    return Price(**scope._asdict(), valid_from=valid_from, kept=tuple(kept), **values)


def _values(price: Price | None, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(price, name) for name in names} if price else {}


def _terms(price: Price) -> tuple[Any, ...]:
    return tuple(getattr(price, name) for name in (*Scope._fields, "valid_from", *_FIELDS, "kept"))
