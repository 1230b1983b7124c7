"""Stage 4: each call's tenant and cost."""

from collections.abc import Sequence

import pyarrow as pa

from fleetmeter_core.events.reassignments import Reassignment
from fleetmeter_core.price_book import PriceBook
from fleetmeter_streams.reassign import tenants_after, with_tenants
from fleetmeter_warehouse.costs import costs


def price(calls: pa.Table, book: PriceBook, moves: Sequence[Reassignment] = ()) -> pa.Table:
    """New calls as they are stored: under the tenants that they are reassigned to, and at those tenants' prices."""
    if moves:
        calls = with_tenants(calls, tenants_after(moves, calls["tenant"], calls))
    else:
        calls = calls.append_column("original_tenant", pa.nulls(len(calls), pa.string()))
    return calls.append_column("cost", costs(calls, book))
