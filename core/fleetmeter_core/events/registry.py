"""Every type of event. To add one, declare it and list it here."""

from functools import reduce
from operator import or_
from typing import Any

import msgspec

from fleetmeter_core.events import (
    admission,
    capacity,
    chargeback,
    erasure,
    finance,
    imports,
    limits,
    observations,
    prices,
    reassignments,
    receivers,
    samples,
    traffic,
)
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Event, type_name
from fleetmeter_core.events.kind import EventKind

# What was measured. Each kind has its own files in the ledger, and its own view.
EVENT_KINDS: tuple[EventKind, ...] = (
    traffic.CALL,
    observations.OBSERVATION,
    traffic.THROTTLE,
    samples.GPU_SAMPLE,
    samples.SERVER_SAMPLE,
)

# What people decided, by `type`. These share the ledger's `control` files and the `audit` view.
CONTROL_TYPES: dict[str, type[ControlEvent]] = {
    type_name(event): event
    for event in (
        *(admission.Budget, admission.DataRule, admission.Key, admission.KeyRevocation),
        *(finance.Billing, finance.NodeCost, finance.ServerGpus, finance.Closing),
        *(imports.Import, imports.Void),
        *(chargeback.Adjustment, chargeback.Markup, chargeback.CostCenter),
        limits.TenantLimits,
        *(prices.Price, prices.ExchangeRate),
        *(reassignments.Reassignment, reassignments.ReassignmentUndone),
        capacity.Profile,
        receivers.Receiver,
        erasure.Erasure,
    )
}

MEASURED_TYPES: dict[str, type[Event]] = {
    type_name(event): event for kind in EVENT_KINDS for event in (kind.event, kind.detail) if event
}

decode_event = msgspec.json.Decoder[Any](reduce(or_, (*MEASURED_TYPES.values(), *CONTROL_TYPES.values()))).decode
