"""One tenant's calls to one model on one node. By the hour, these would be nearly as many as the calls."""

from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.rollups import USAGE, Summary

KIND = Summary("usage_by_day", DAY_US, ("tenant", "node", "provider", "model", "outcome"), USAGE).kind()
