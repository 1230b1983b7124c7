"""The coordinator: the part of the API that proxies ask about budgets, shared caps, keys and each other."""

from fleetmeter_control.coordinator.process import running_coordinator
from fleetmeter_control.coordinator.service import Coordinator

__all__ = ["Coordinator", "running_coordinator"]
