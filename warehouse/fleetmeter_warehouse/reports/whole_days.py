"""A day that retention has summed up cannot be divided, so a report that would need that is refused."""

from collections.abc import Iterable
from datetime import datetime

from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange
from fleetmeter_warehouse.summed import first_within_sums


def check_ends(snapshot: Snapshot, period: TimeRange) -> None:
    check_cuts(snapshot, "since", [period.since])
    check_cuts(snapshot, "until", [period.until])


def check_cuts(snapshot: Snapshot, parameter: str, times: Iterable[datetime | None]) -> None:
    if at := first_within_sums(snapshot, times):
        zone = snapshot.billing.zone
        raise BadParameter(
            parameter,
            f"retention has kept only the sums of {at.astimezone(zone):%Y-%m-%d}, so the day cannot be cut at "
            f"{at.astimezone(zone):%H:%M}. Ask for whole days in {zone.key}.",
        )
