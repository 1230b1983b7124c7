"""What decides a tenant's amount due besides its calls."""

from decimal import Decimal

from fleetmeter_core.events.control import AMOUNT_MAX, ControlEvent, check_amount
from fleetmeter_core.events.fields import Name, Time
from fleetmeter_core.events.finance import Month
from fleetmeter_core.times import EPOCH

MARKUP_PERCENT_MAX = 10_000
_PERCENT_PLACES = 4


class Adjustment(ControlEvent, tag="adjustment", kw_only=True):
    """A fee or, if negative, a credit. A later one with the same `entry` replaces it, so an amount of 0 undoes it."""

    subject_fields = ("entry",)

    entry: Name
    month: Month
    # Null for overhead, which tenants share by what they owe for their calls. No default, so that none is by mistake.
    tenant: Name | None
    amount: Decimal

    def __post_init__(self) -> None:
        if not self.amount.is_finite() or self.amount.copy_abs() >= AMOUNT_MAX:
            raise ValueError(f"amount must be less than {AMOUNT_MAX:,} either way, not {self.amount}")
        check_amount("amount", self.amount.copy_abs())


class Markup(ControlEvent, tag="markup", kw_only=True):
    """What a tenant pays on top of what is due for the calls that end from `valid_from` on. Negative for a discount."""

    subject_fields = ("tenant",)

    tenant: Name
    percent: Decimal
    valid_from: Time

    def __post_init__(self) -> None:
        percent = self.percent
        if not (percent.is_finite() and -100 <= percent <= MARKUP_PERCENT_MAX):
            raise ValueError(f"percent must be from -100 to {MARKUP_PERCENT_MAX:,}, not {percent}")
        if percent != round(percent, _PERCENT_PLACES):
            raise ValueError(f"percent may have at most {_PERCENT_PLACES} decimal places, and {percent} has more")


class CostCenter(ControlEvent, tag="cost_center", kw_only=True):
    """The cost centre of a tenant's calls that end from `valid_from` on. Null for none."""

    subject_fields = ("tenant",)

    tenant: Name
    cost_center: Name | None
    valid_from: Time

    def __post_init__(self) -> None:
        if self.valid_from < EPOCH:
            raise ValueError(f"valid_from cannot be before {EPOCH.year}")
