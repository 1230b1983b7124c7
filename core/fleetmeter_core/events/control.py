import uuid
from datetime import UTC, datetime
from decimal import Decimal

import msgspec

from fleetmeter_core.events.traffic import Event, Name, Time

MONEY_PLACES = 12
AMOUNT_MAX = Decimal(10**12)


class ControlEvent(Event, kw_only=True, omit_defaults=False):
    """An admin's decision. It stays in the ledger for good, and its type and id identify it.

    Of two that decide the same thing, the later `set_at` holds, in whatever order they arrived.
    """

    id: Name = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    set_at: Time = msgspec.field(default_factory=lambda: datetime.now(UTC))


def check_amount(name: str, amount: Decimal | None) -> None:
    """Raise ValueError unless the ledger can hold `amount` of money exactly."""
    if amount is None:
        return
    if not amount.is_finite() or not 0 <= amount < AMOUNT_MAX:
        raise ValueError(f"{name} must be 0 or more and below {AMOUNT_MAX:,}, not {amount}")
    if amount != round(amount, MONEY_PLACES):
        raise ValueError(f"{name} may have at most {MONEY_PLACES} decimal places, and {amount} has more")
