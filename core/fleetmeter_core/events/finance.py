from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple
from zoneinfo import ZoneInfo

from msgspec import Meta

from fleetmeter_core.events.control import MONEY_PLACES, ControlEvent, check_amount
from fleetmeter_core.events.fields import EARLIEST_TIME, GPUS_MAX, Name, Time
from fleetmeter_core.times import time_zone

# Above this, a day's picoseconds times the hourly picos would not fit in 128 bits.
NODE_PER_HOUR_MAX = 10**9
GPU_PLACES = 6
HOURS_PER_MONTH = 730
# With more, a month's picoseconds times its cost would not fit either.
_MONTHLY_PLACES = 6

Month = Annotated[str, Meta(pattern=r"^2[0-9]{3}-(0[1-9]|1[0-2])\Z")]
Currency = Annotated[str, Meta(pattern=r"^[A-Z]{3}\Z")]
# What a local call is due at: its price, its share of the GPU cost, or `auto` for the first if it has one.
LocalCalls = Literal["auto", "gpu-cost", "price"]
# Whether idle GPU cost stays on a line of its own, or is shared among each node's users.
Idle = Literal["line", "share"]


class Billing(ControlEvent, tag="billing", kw_only=True):
    """The currency and the zone that the books are kept in, who issues their statements, and by what rules."""

    currency: Currency
    timezone: Name
    issuer: Name
    local_calls: LocalCalls = "auto"
    idle: Idle = "line"

    def __post_init__(self) -> None:
        time_zone(self.timezone)

    @property
    def zone(self) -> ZoneInfo:
        return time_zone(self.timezone)


class NodeCost(ControlEvent, tag="node_cost", kw_only=True):
    """What a node's hardware costs from `valid_from` until `valid_until` or the node's next record, if sooner."""

    subject_fields = ("node",)

    node: Name
    # One of the two. The second is for the whole node, and the same in each month however long that is.
    per_gpu_hour: Decimal | None = None
    per_month: Decimal | None = None
    gpus: int | float = 1
    valid_from: Time
    valid_until: Time | None = None

    def __post_init__(self) -> None:
        if (self.per_gpu_hour is None) == (self.per_month is None):
            raise ValueError("a node's cost is either per_gpu_hour or per_month")
        check_amount("per_gpu_hour", self.per_gpu_hour)
        check_amount("per_month", self.per_month, _MONTHLY_PLACES)
        _check_gpus(self.gpus)
        if self.per_hour >= NODE_PER_HOUR_MAX:
            raise ValueError(f"a node must cost less than {NODE_PER_HOUR_MAX:,} an hour")
        _check_dates(self.valid_from, self.valid_until)

    @property
    def per_hour(self) -> Decimal:
        """For a monthly cost, in a month of the mean length."""
        if self.per_gpu_hour is None:
            return round((self.per_month or Decimal(0)) / HOURS_PER_MONTH, MONEY_PLACES)
        return self.per_gpu_hour * Decimal(str(self.gpus))

    @property
    def picos_per_hour(self) -> int:
        return round(self.per_hour.scaleb(MONEY_PLACES))


class ServerGpus(ControlEvent, tag="server_gpus", kw_only=True):
    """How many of a node's GPUs one server has to itself. It is known by its model or by its upstream's name."""

    subject_fields = ("node", "model", "upstream", "head")

    node: Name
    model: Name | None = None
    upstream: Name | None = None
    # For a server that spans nodes: the node that its calls are recorded on, if that is another.
    head: Name | None = None
    gpus: int | float
    valid_from: Time
    valid_until: Time | None = None

    def __post_init__(self) -> None:
        if (self.model is None) == (self.upstream is None):
            raise ValueError("a server is named by either its model or its upstream")
        if self.head == self.node:
            raise ValueError("head is for another node than the record's own")
        _check_gpus(self.gpus)
        _check_dates(self.valid_from, self.valid_until)


def _check_gpus(gpus: float) -> None:
    if not (0 < gpus <= GPUS_MAX and gpus == round(gpus, GPU_PLACES)):
        raise ValueError(f"gpus must be above 0 and at most {GPUS_MAX:,}, with up to {GPU_PLACES} decimal places")


def _check_dates(valid_from: datetime, valid_until: datetime | None) -> None:
    if valid_from < EARLIEST_TIME:
        raise ValueError(f"a node's record cannot start before {EARLIEST_TIME.year}")
    if valid_until is not None and valid_until < valid_from:
        raise ValueError("a node's record cannot end before it starts")


class Figures(NamedTuple):
    """What a statement's line adds up. On a correction each is a change, and may be negative.

    A cent stands for the currency's minor unit, whatever that is.
    """

    calls: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    estimated_tokens: int = 0
    microseconds: int = 0
    gpu_microseconds: int = 0
    charges_picos: int = 0
    gpu_picos: int = 0
    # The line's part of the idle cost, were that shared out. The idle line keeps that of nodes which nobody used.
    idle_picos: int = 0
    charges_cents: int = 0
    gpu_cents: int = 0
    idle_cents: int = 0
    # A markup, or the whole of an adjustment. The second holds where idle cost is shared, since both may follow it.
    added_cents: int = 0
    added_with_idle_cents: int = 0


class Payer(NamedTuple):
    """All null for idle time."""

    tenant: str | None = None
    provider: str | None = None
    model: str | None = None


class Terms(NamedTuple):
    """How a line comes to be due, and to whom it rolls up. A payer has a line for each set of terms in the month."""

    basis: Literal["price", "gpu_cost", "adjustment", "overhead"] = "price"
    cost_center: str | None = None
    markup_percent: Decimal = Decimal(0)
    # An adjustment's name, and why it was made.
    entry: str | None = None
    reason: str | None = None


class Rate(NamedTuple):
    # `seconds`, a kind of token such as `input_tokens`, or another billed quantity.
    meter: str
    # Picos for a second, or for a million tokens.
    picos: int
    # The date of the price that set it. A local model that has none is free.
    valid_from: Time | None
    # What others pay, where the tenant has a price of its own.
    list_picos: int | None = None


class Line(NamedTuple):
    # When the calls ended. A line of an earlier month than its statement's is a correction.
    month: Month
    payer: Payer
    figures: Figures
    # The microseconds or tokens that were charged at each rate.
    metered: tuple[tuple[Rate, int], ...]
    terms: Terms = Terms()


class NodeRate(NamedTuple):
    """The time in a month for which a node had one cost."""

    node: str
    since: Time
    until: Time
    gpus: float
    per_gpu_hour: Decimal
    microseconds: int
    cost: Decimal


class NodeUse(NamedTuple):
    """A tenant's part of a node's month. Idle time has no tenant, and neither has the sum of the smallest parts."""

    node: str
    tenant: str | None
    is_idle: bool
    gpu_microseconds: int
    picos: int
    # Its part of the node's idle cost, were that shared out.
    idle_picos: int


class BudgetUse(NamedTuple):
    tenant: str
    # The part of the tenant that the budget is for, such as `job nightly`.
    scope: str | None
    per: str
    set_at: Time
    limit_picos: int
    spent_picos: int


class Workings(NamedTuple):
    """What a workbook shows beside the lines, so that its figures can be traced."""

    node_rates: tuple[NodeRate, ...]
    node_uses: tuple[NodeUse, ...]
    # Each tenant's amount due on the statement before, by that month's rules.
    due_before: tuple[tuple[str | None, Decimal], ...]
    budgets: tuple[BudgetUse, ...]


class ClosedMonth(ControlEvent, tag="closing", kw_only=True, forbid_unknown_fields=False):
    """A stored `Closing`, read without its lines and workings, which are megabytes with thousands of tenants."""

    subject_fields = ("month",)

    month: Month
    since: Time
    until: Time
    currency: Name
    timezone: Name
    issuer: Name
    # For each month that this brought up to date, a digest of what its figures were made from.
    digests: dict[Month, str]
    # How busy GPU time is split in this month, also for its corrections. Format 1 knew only equal shares.
    gpu_rule: Literal["equal", "work"] = "equal"
    # Null in a month that was closed before statements had an amount due. Such a month billed its charges.
    local_calls: LocalCalls | None = None
    idle: Idle = "line"
    # The decimal places of the cents in `lines`.
    places: Annotated[int, Meta(ge=0, le=MONEY_PLACES)] = 2

    def __post_init__(self) -> None:
        time_zone(self.timezone)


class Closing(ClosedMonth, tag="closing", kw_only=True, forbid_unknown_fields=True):
    """A month's statement, with all that its exports show."""

    unaudited_fields = ("lines", "digests", "workings")

    lines: tuple[Line, ...]
    workings: Workings | None = None
