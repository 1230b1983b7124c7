"""What all control events share: who decided, when and why, and what about."""

import uuid
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, ClassVar

import msgspec

from fleetmeter_core.events.fields import Event, Name, Time
from fleetmeter_core.times import EPOCH

MONEY_PLACES = 12
AMOUNT_MAX = Decimal(10**12)
REASON_LENGTH_MAX = 2000
# The `set_at` of an event that leaves its place in the order to the ledger.
UNORDERED = EPOCH


class ControlEvent(Event, kw_only=True, omit_defaults=False, forbid_unknown_fields=True):
    """An admin's decision. It stays in the ledger for good, and its type and id identify it.

    An unknown field is an error, since whoever sent it expects it to have an effect.
    """

    # The fields that say what the event is about. Of two events with the same subject, the later `set_at` holds.
    subject_fields: ClassVar[tuple[str, ...]] = ()
    # Fields that the audit leaves out, as secret or as too long to read.
    unaudited_fields: ClassVar[tuple[str, ...]] = ()

    id: Name = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    set_at: Time = UNORDERED
    # The clock's time when the ledger chose `set_at`. That is later if a stored event came from a fast clock.
    made_at: Time | None = None
    actor: Name | None = None
    reason: Annotated[str, msgspec.Meta(max_length=REASON_LENGTH_MAX)] | None = None

    @property
    def when(self) -> datetime:
        """The time to show to people."""
        return self.made_at or self.set_at

    @property
    def order(self) -> tuple[datetime, str]:
        return self.set_at, self.id

    @property
    def subject(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.subject_fields)

    @property
    def decision(self) -> dict[str, Any]:
        """The fields of its own type. Two events that are equal in these say the same."""
        return {name: getattr(self, name) for name in self.__struct_fields__ if name not in _COMMON_FIELDS}


_COMMON_FIELDS = frozenset(ControlEvent.__struct_fields__)


def check_amount(name: str, amount: Decimal | None, places: int = MONEY_PLACES) -> None:
    """Raise ValueError unless the ledger can hold `amount` of money exactly."""
    if amount is None:
        return
    if not amount.is_finite() or not 0 <= amount < AMOUNT_MAX:
        raise ValueError(f"{name} must be 0 or more and below {AMOUNT_MAX:,}, not {amount}")
    if amount != round(amount, places):
        raise ValueError(f"{name} may have at most {places} decimal places, and {amount} has more")
