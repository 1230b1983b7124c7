"""The currency and the zone that the books are kept in."""

from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.events.finance import Billing


def set_billing(writer: LedgerWriter, **fields: str | None) -> bool:
    """What is left out stays as it is. No amount is converted. Returns whether anything changed."""
    stated = {name: value for name, value in fields.items() if value is not None}
    return writer.store_if_different(checked(Billing, **writer.snapshot.billing.decision | stated))
