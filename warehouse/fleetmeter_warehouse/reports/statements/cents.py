"""Rounding that leaves parts adding up to their whole."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

from fleetmeter_core.events.finance import Payer

CENT_PICOS = 10**10


def nearest_cent(picos: int) -> int:
    return (picos + CENT_PICOS // 2) // CENT_PICOS


def scaled(whole: int, places: int) -> Decimal:
    """Such as cents as an amount. Unlike `scaleb`, it never rounds."""
    return Decimal(f"{whole}E-{places}")


def apportion[Key](total: int, exact: Mapping[Key, int], unit: int) -> dict[Key, int]:
    """Each of `exact` in whole `unit`s, adding up to `total`. The largest remainders round up, the first in a tie."""
    if not exact:
        return {}
    each, extra = divmod(total - sum(amount // unit for amount in exact.values()), len(exact))
    rounded_up = set(sorted(exact, key=lambda key: -(exact[key] % unit))[:extra])
    return {key: amount // unit + each + (key in rounded_up) for key, amount in exact.items()}


def apportion_cents(total: int, picos: Mapping[Payer, int]) -> dict[Payer, int]:
    """Tenants are rounded before their lines, so that no tenant's total gathers the errors of many."""
    tenants: dict[str | None, dict[Payer, int]] = defaultdict(dict)
    for payer, amount in picos.items():
        tenants[payer.tenant][payer] = amount
    totals = apportion(total, {tenant: sum(lines.values()) for tenant, lines in tenants.items()}, CENT_PICOS)
    rounded = (apportion(totals[tenant], lines, CENT_PICOS) for tenant, lines in tenants.items())
    return {payer: cents for lines in rounded for payer, cents in lines.items()}


def in_proportion[Key](total: int, weights: Mapping[Key, int]) -> dict[Key, int]:
    return apportion(total, {key: total * weight for key, weight in weights.items()}, sum(weights.values()))
