"""Fleetmeter's processes: the supervisor, the worker and the demo."""
