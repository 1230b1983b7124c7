"""An hour of one tenant's calls to one model."""

from fleetmeter_warehouse.rollups import HOUR_US, USAGE, Summary

KIND = Summary("usage_by_tenant", HOUR_US, ("tenant", "provider", "model", "outcome"), USAGE).kind()
