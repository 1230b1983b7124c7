"""The edge: the part of the API that proxies ask about budgets, shared caps, keys and each other."""

from fleetmeter_control.coordinator.service import Edge, running_edge

__all__ = ["Edge", "running_edge"]
