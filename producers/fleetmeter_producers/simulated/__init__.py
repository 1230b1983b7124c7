"""A model server without a model, for the demo, tests and benchmarks."""

from fleetmeter_producers.simulated.engine import ServerProfile
from fleetmeter_producers.simulated.server import SimulatedServer

__all__ = ["ServerProfile", "SimulatedServer"]
