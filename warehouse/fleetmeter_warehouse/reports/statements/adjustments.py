"""A month's adjustments, under the names that their tenants have now."""

from msgspec.structs import replace

from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.events.reassignments import Reassignment, ReassignmentUndone
from fleetmeter_core.history import latest
from fleetmeter_core.reassignments import standing, tenant_after
from fleetmeter_core.times import MICROSECOND
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import TimeRange


def adjustments_of(snapshot: Snapshot, month: str, period: TimeRange) -> list[Adjustment]:
    """Each goes where all its tenant's calls go from the month's end on. A move of some calls takes none along."""
    assert period.until
    moves = standing(snapshot.controls(Reassignment), snapshot.controls(ReassignmentUndone))
    for_good, end = [move for move in moves if move.until is None], period.until - MICROSECOND
    return [
        replace(it, tenant=it.tenant and tenant_after(for_good, it.tenant, end, job=None, user=None, key_id=None))
        for it in latest(snapshot.controls(Adjustment)).values()
        if it.month == month
    ]
