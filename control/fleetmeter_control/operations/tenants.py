"""Where a tenant's prompts may go."""

from collections.abc import Sequence

from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.events.admission import DataRule


def set_data_rule(writer: LedgerWriter, tenant: str, providers: Sequence[str] | None) -> bool:
    """Allow these remote providers, or with None any. Returns whether anything changed."""
    return writer.store_if_different(checked(DataRule, tenant=tenant, providers=providers))
