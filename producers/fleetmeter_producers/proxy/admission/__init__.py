"""Whether a call may go, and where: keys, data rules, budgets, slots, remote caps and the fleet's queue."""

from fleetmeter_producers.proxy.admission.admission import Admission, FleetModel
from fleetmeter_producers.proxy.admission.callers import Ask, Caller
from fleetmeter_producers.proxy.admission.pools import ModelLoad
from fleetmeter_producers.proxy.admission.slot_search import NoServer
from fleetmeter_producers.proxy.admission.turns import Forward, Ticket

__all__ = ["Admission", "Ask", "Caller", "FleetModel", "Forward", "ModelLoad", "NoServer", "Ticket"]
