"""Measures one model server with prompts of its own, within a time limit."""

from fleetmeter_producers.probe.measure import Limits, Probe

__all__ = ["Limits", "Probe"]
