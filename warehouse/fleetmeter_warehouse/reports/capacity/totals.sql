-- Sums over all calls, by node, model and tenant.
SELECT
    node, model, tenant,
    count(*) AS calls,
    count(CASE WHEN locality = 'local' THEN duration_ms END) AS timed_calls,
    sum(CASE WHEN locality = 'local' THEN duration_ms / greatest(concurrency, 1) END) / 1000 AS node_seconds,
    count_if(cost > 0)::BIGINT AS charged_calls,
    sum(cost) AS cost,
    -- The calls that processed about their whole prompt.
    sum(CASE WHEN cold THEN prefill_ms END) AS cold_ms,
    sum(CASE WHEN cold THEN uncached_tokens END)::DOUBLE AS cold_tokens
FROM (
    SELECT
        *,
        prefill_ms IS NOT NULL AND uncached_tokens >= 0.75 * input_tokens AND coalesce(attempt, 0) = 0 AS cold
    FROM {measured}
    WHERE ended_at >= $since AND ended_at < $until AND ($tenant IS NULL OR tenant = $tenant)
)
GROUP BY node, model, tenant
