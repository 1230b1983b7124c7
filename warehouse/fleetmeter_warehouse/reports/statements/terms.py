"""The terms on which a month's calls are due: at their price or their GPU cost, with a markup, in a cost centre."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import cache, cached_property
from itertools import pairwise

from fleetmeter_core.events.chargeback import CostCenter, Markup
from fleetmeter_core.events.finance import Idle, LocalCalls, Terms
from fleetmeter_core.history import record_at, timelines
from fleetmeter_core.price_book import Scope
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.gpu.stored import running_in, whole_hours_us
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.sql import floor_among, literal

NO_STRETCH = "NULL::BIGINT"


class TermsBook:
    def __init__(self, snapshot: Snapshot, period: TimeRange, local_calls: LocalCalls | None) -> None:
        """`local_calls` is the month's own rule, as in `Closing`."""
        assert period.since and period.until
        self.period, self.local_calls, self.since, self.until = period, local_calls, period.since, period.until
        self.files = running_in(snapshot.store, snapshot.files("call"), *whole_hours_us(period.since, period.until))
        # A call that runs past the month's end has GPU cost in it, and the terms of the moment at which it ends.
        self.last_end = max([period.until, *(from_microseconds(file.last_us + 1) for file in self.files)])
        self.prices = snapshot.price_book
        self.prices_by_node = any(scope.node for scope in self.prices.histories)
        self._price_at = cache(self.prices.price_at)
        self._markups = timelines(snapshot.controls(Markup))
        self._cost_centers = timelines(snapshot.controls(CostCenter))

    def stretch_sql(self, ended_us: str = "epoch_us(ended_at)") -> str:
        """A label in which two calls of one tenant, model and node are equal only if they have the same terms."""
        if not self._changes:
            return NO_STRETCH
        # Only the calls that a change may touch are divided, since dividing moves the last digit of a share.
        touched = (
            _among(column, {name for of, name, _ in self._changes if of == column}) for column in ("tenant", "provider")
        )
        starts_us = sorted(map(to_microseconds, {self.since, *(at for _, _, at in self._changes)}))
        return f"CASE WHEN {' OR '.join(touched)} THEN {floor_among(ended_us, starts_us)} END"

    def divides(self, since: datetime, until: datetime) -> bool:
        """Whether any terms change within this time."""
        return any(since < at < until for _, _, at in self._changes)

    def sets_apart(self, providers: Iterable[str]) -> bool:
        """Whether that label is given to the calls of some of these providers, and not to those of others."""
        touched = {name for column, name, _ in self._changes if column == "provider"}
        return len({provider in touched for provider in providers}) > 1

    @cached_property
    def _changes(self) -> list[tuple[str, str, datetime]]:
        """Each with the column and the value of the calls that it may touch."""
        changes = [
            *(("tenant", record.tenant, record.valid_from) for it in self._markups.values() for record in it),
            *(("tenant", record.tenant, record.valid_from) for it in self._cost_centers.values() for record in it),
            *(
                ("provider", price.provider, price.valid_from)
                for history in self.prices.histories.values()
                for before, price in pairwise([None, *history])
                if self.local_calls == "auto" and price and price.has_rates != bool(before and before.has_rates)
            ),
        ]
        return [change for change in changes if self.since < change[2] < self.last_end]

    def of_calls(self, scope: Scope, stretch_us: int | None, *, local: bool) -> Terms:
        """`stretch_us` is the calls' value of `stretch_sql`."""
        at = self.since if stretch_us is None else from_microseconds(stretch_us)
        markup = record_at(self._markups.get((scope.tenant,), []), at)
        unpriced = local and self.local_calls == "auto" and self._price_at(self.prices.narrowed(scope), at) is None
        return Terms(
            "gpu_cost" if unpriced or (local and self.local_calls == "gpu-cost") else "price",
            self.cost_center(scope.tenant, at),
            markup.percent if markup else Decimal(0),
        )

    def cost_center(self, tenant: str | None, at: datetime) -> str | None:
        record = record_at(self._cost_centers.get((tenant,), []), at)
        return record.cost_center if record else None


def before_markup(terms: Terms, figures: Mapping[str, int], idle: Idle, unit: str) -> int:
    """What is due for a line's calls. `unit` chooses among its figures: picos or cents."""
    if terms.basis == "gpu_cost":
        return figures[f"gpu_{unit}"] + figures[f"idle_{unit}"] * (idle == "share")
    return figures[f"charges_{unit}"]


def _among(column: str, names: Iterable[str]) -> str:
    return f"{column} IN ({', '.join(map(literal, sorted(names))) or 'NULL'})"
