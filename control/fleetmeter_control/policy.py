"""The policy that a snapshot of the ledger holds."""

from functools import lru_cache

from fleetmeter_core.policy import policy_of

# Every request to the API asks, and the answer changes only with the snapshot.
policy_in = lru_cache(maxsize=1)(policy_of)
