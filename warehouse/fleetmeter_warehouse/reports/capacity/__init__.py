"""The reports behind `diagnose`, `retries` and `size`. SQL sums up the calls, and `fleetmeter_core.capacity` judges."""
