"""Whether a call may go, and where: keys, data rules, budgets, the local pool, remote caps and the fleet's queue."""

from fleetmeter_producers.proxy.admission.admission import Admission, FleetModel, Forward, Ticket
from fleetmeter_producers.proxy.admission.callers import Ask, Caller
from fleetmeter_producers.proxy.admission.pools import ModelLoad

__all__ = ["Admission", "Ask", "Caller", "FleetModel", "Forward", "ModelLoad", "Ticket"]
