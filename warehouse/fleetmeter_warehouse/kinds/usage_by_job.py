"""An hour of one job."""

from fleetmeter_warehouse.rollups import HOUR_US, USAGE, Summary

KIND = Summary("usage_by_job", HOUR_US, ("tenant", "job"), USAGE).kind()
