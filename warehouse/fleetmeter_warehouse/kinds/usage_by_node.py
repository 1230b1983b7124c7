"""An hour of one model on one node, with its speeds."""

from fleetmeter_warehouse.rollups import HISTOGRAMS, HOUR_US, MEANS, USAGE, Summary

KIND = Summary("usage_by_node", HOUR_US, ("node", "provider", "model", "outcome"), USAGE + MEANS + HISTOGRAMS).kind()
