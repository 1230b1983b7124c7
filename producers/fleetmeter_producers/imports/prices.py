"""A finance team's price list. A row is one price, whole: an empty cell means that there is no such rate."""

import re
import unicodedata
from datetime import datetime
from decimal import Decimal
from typing import Any

from fleetmeter_core.events.control import check_amount
from fleetmeter_core.events.prices import ALWAYS, RATES, Conditions
from fleetmeter_core.price_book import Scope
from fleetmeter_core.price_changes import PriceChange, capabilities_in, parse_rates
from fleetmeter_core.quantities import check_rate_name, check_spelling
from fleetmeter_producers.imports.fields import LINE, Field, FieldReader, Layout
from fleetmeter_producers.imports.source import Source

PRICE_ROWS_MAX = 10_000


def _token_rate(*names: str) -> Field:
    """Only a name that says `per million` is taken unasked, since a rate for a thousand tokens looks just the same."""
    units = ("per million", "per million tokens", "per 1M", "per 1M tokens", "per MTok")
    return Field(
        "money", aliases=tuple(f"{name}{word} {unit}" for name in names for word in ("", " price") for unit in units)
    )


FIELDS = {
    "provider": Field("text", required=True),
    "model": Field("text", required=True),
    "tenant": Field("text"),
    "node": Field("text"),
    "valid_from": Field("time", aliases=("from", "effective from", "effective date", "start date")),
    "service_tier": Field("keyword"),
    "region": Field("keyword"),
    "hours": Field("text"),
    "above_input_tokens": Field("size"),
    "per_second": Field("money", aliases=("price per second",)),
    "per_million_input": _token_rate("input"),
    "per_million_cached": _token_rate("cached", "cached input", "cache read"),
    "per_million_cache_write": _token_rate("cache write"),
    "per_million_output": _token_rate("output"),
    "multiplier": Field("money"),
    "other_rates": Field("text", length_max=4096),
    "currency": Field("keyword"),
    "listed_in": Field("text"),
    "same_as": Field("text"),
    "capabilities": Field("text"),
    "context_window": Field("size"),
}


class PriceSheet:
    def __init__(self, source: Source, layout: Layout) -> None:
        self._source = source
        self._currency = layout.conventions.currency or ""
        self._reader = FieldReader(source, FIELDS, layout)
        if not {*RATES, "other_rates"} & set(self._reader.names):
            self._reader.require(["per_million_input", "per_million_output", "per_second"])
        self.unread_columns = self._reader.unread_columns

    def changes(self, default_start: datetime | None) -> list[PriceChange]:
        """All of the rows, or an error for the first that is wrong: half a price list is of no use."""
        found: dict[tuple[object, ...], tuple[int, PriceChange]] = {}
        spellings: dict[str, str] = {}
        for row in self._reader.rows(PRICE_ROWS_MAX):
            try:
                _check_one_spelling(row["provider"], spellings)
                change = self._change(row, default_start)
            except ValueError as error:
                raise self._source.refusal(f"line {row[LINE]}: {error}. Nothing was stored.") from None
            key = change.scope, change.valid_from, change.conditions
            line, first = found.setdefault(key, (row[LINE], change))
            if first != change:
                raise self._source.refusal(f"lines {line} and {row[LINE]} give two prices for one model and date.")
        if not found:
            raise self._source.refusal("there is no price below the header.")
        return [change for _, change in found.values()]

    def _change(self, row: dict[str, Any], default_start: datetime | None) -> PriceChange:
        currency = (row.get("currency") or self._currency).upper()
        if not re.fullmatch("[A-Z]{3}", currency):
            raise ValueError(f"{currency[:20]!r} is not a currency's code, such as USD")
        if row.get("valid_from") and not 1900 <= row["valid_from"].year < 3000:
            raise ValueError("valid_from is not between the years 1900 and 3000")
        conditions = Conditions(*map(row.get, Conditions._fields))
        amounts = {name: row[name] and Decimal(row[name]) for name in (*RATES, "multiplier") if name in row}
        for name, amount in amounts.items():
            check_amount(name, amount)
        stated: dict[str, Any] = amounts | {"currency": currency}
        if "other_rates" in row:
            stated["other_rates"] = parse_rates(row["other_rates"] or "")
            for name in stated["other_rates"]:
                check_rate_name(name)
                check_spelling(name)
        if conditions == ALWAYS:
            if stated.pop("multiplier", None) is not None:
                raise ValueError(f"a multiplier needs one of {', '.join(Conditions._fields)}")
            # The model's tiers are those that this list gives it, in rows of their own.
            stated["tiers"] = ()
            stated |= {name: row[name] for name in ("listed_in", "same_as") if name in row}
        elif stated.pop("per_second", None) is not None:
            raise ValueError(f"per_second cannot be set for {conditions.text}")
        if row.get("capabilities"):
            stated["capabilities"] = capabilities_in(row["capabilities"])
        if row.get("context_window"):
            stated["context_window"] = row["context_window"]
        scope = Scope(row["provider"], row["model"], row.get("tenant"), row.get("node"))
        return PriceChange(scope, row.get("valid_from") or default_start, stated, conditions)


def _check_one_spelling(provider: str, spellings: dict[str, str]) -> None:
    """A price under another spelling would apply to no call."""
    first = spellings.setdefault(unicodedata.normalize("NFKC", provider).casefold().rstrip("."), provider)
    if first != provider:
        raise ValueError(f"the provider {provider!r} is written {first!r} in an earlier line")
