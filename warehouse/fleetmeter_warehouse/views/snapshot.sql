-- The commit of the ledger that these views show.
-- version: The commit's number
-- committed_at: When it was made
-- stamp: The ledger's place and id, the version, the billing zone and the views' definitions, which tell whether the views are current
-- gpu_days_pending: UTC days that gpu_cost leaves out in fleetmeter.duckdb, since no worker has split their calls yet
SELECT *, len({unsplit_days}) AS gpu_days_pending FROM {commit}
