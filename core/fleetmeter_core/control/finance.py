from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from fleetmeter_core.control.base import ControlEvent, check_amount
from fleetmeter_core.events import EARLIEST_TIME, Name, Time

# Above this, a day's picoseconds times the hourly picos would not fit in 128 bits.
NODE_PER_HOUR_MAX = 10**9


class NodeCost(ControlEvent, tag="node_cost", kw_only=True):
    """What a node's hardware costs from `valid_from` until `valid_until` or the node's next record, if sooner."""

    node: Name
    per_gpu_hour: Decimal
    gpus: Annotated[int, Meta(ge=1, le=100_000)] = 1
    valid_from: Time
    valid_until: Time | None = None

    def __post_init__(self) -> None:
        check_amount("per_gpu_hour", self.per_gpu_hour)
        if self.per_hour >= NODE_PER_HOUR_MAX:
            raise ValueError(f"a node must cost less than {NODE_PER_HOUR_MAX:,} an hour")
        if self.valid_from < EARLIEST_TIME:
            raise ValueError(f"a node's cost cannot start before {EARLIEST_TIME.year}")
        if self.valid_until is not None and self.valid_until < self.valid_from:
            raise ValueError("a node's cost cannot end before it starts")

    @property
    def per_hour(self) -> Decimal:
        return self.per_gpu_hour * self.gpus


def node_history(costs: Iterable[NodeCost], node: str) -> list[NodeCost]:
    """A node's records by date, less those that a correction replaced. `costs` are in the order of `set_at`."""
    standing = {cost.valid_from: cost for cost in costs if cost.node == node}
    return [standing[start] for start in sorted(standing)]


def node_cost_at(costs: Iterable[NodeCost], node: str, at: datetime) -> NodeCost | None:
    begun = [cost for cost in node_history(costs, node) if cost.valid_from <= at]
    return begun[-1] if begun and (begun[-1].valid_until is None or at < begun[-1].valid_until) else None
