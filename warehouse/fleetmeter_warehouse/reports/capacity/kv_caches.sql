-- A `KvCache` for each model on each server that has samples in the range.
WITH samples AS (
    SELECT *, epoch(ended_at - started_at) AS seconds FROM {samples} WHERE ended_at > $since AND started_at < $until
)
SELECT
    node, model, upstream,
    arg_max(kv_cache_tokens, ended_at) AS tokens,
    sum(CASE WHEN running_calls > 0 OR kv_cache_usage >= $full_usage THEN seconds ELSE 0 END) AS working_s,
    -- A cache that is full while no call waits is only well used. The mean is at least a half if one mostly does.
    sum(CASE WHEN kv_cache_usage >= $full_usage AND waiting_calls >= 0.5 THEN seconds ELSE 0 END) AS full_s,
    least(coalesce(sum(preemptions), 0), 1e18)::BIGINT AS preemptions
FROM samples
GROUP BY node, model, upstream
ORDER BY node, model, upstream
