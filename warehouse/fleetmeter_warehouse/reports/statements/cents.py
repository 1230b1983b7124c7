"""Rounding that leaves parts adding up to their whole. A cent is the currency's minor unit, whatever that is."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.finance import Payer, Terms

# What tells a month's lines apart.
type Item = tuple[Payer, Terms]


def cent_picos(places: int) -> int:
    return int(10 ** (MONEY_PLACES - places))


def nearest(amount: int, unit: int) -> int:
    """In whole `unit`s. A half rounds up."""
    return (amount + unit // 2) // unit


def percent_of(amount: int, percent: Decimal) -> int:
    numerator, denominator = percent.as_integer_ratio()
    return nearest(amount * numerator, 100 * denominator)


def scaled(whole: int, places: int) -> Decimal:
    """Such as cents as an amount. Unlike `scaleb`, it never rounds."""
    return Decimal(f"{whole}E-{places}")


def apportion[Key](total: int, exact: Mapping[Key, int], unit: int) -> dict[Key, int]:
    """Each of `exact` in whole `unit`s, adding up to `total`. The largest remainders round up, the first in a tie."""
    if len(exact) < 2:
        return dict.fromkeys(exact, total)
    each, extra = divmod(total - sum(amount // unit for amount in exact.values()), len(exact))
    rounded_up = set(sorted(exact, key=lambda key: -(exact[key] % unit))[:extra])
    return {key: amount // unit + each + (key in rounded_up) for key, amount in exact.items()}


def by_tenant(amounts: Mapping[Item, int]) -> dict[str | None, dict[Item, int]]:
    tenants: dict[str | None, dict[Item, int]] = defaultdict(dict)
    for item, amount in amounts.items():
        tenants[item[0].tenant][item] = amount
    return tenants


def apportion_by_tenant(total: int, exact: Mapping[Item, int], unit: int) -> dict[Item, int]:
    """Tenants are rounded before their lines, so that no tenant's total gathers the errors of many."""
    tenants = by_tenant(exact)
    totals = apportion(total, {tenant: sum(lines.values()) for tenant, lines in tenants.items()}, unit)
    rounded = (apportion(totals[tenant], lines, unit) for tenant, lines in tenants.items())
    return {item: cents for lines in rounded for item, cents in lines.items()}


def in_proportion[Key](total: int, weights: Mapping[Key, int]) -> dict[Key, int]:
    return apportion(total, {key: total * weight for key, weight in weights.items()}, sum(weights.values()))
