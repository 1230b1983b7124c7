-- The `totals` of each node, model, tenant and other dimension, beside the sums over its `retries`.
WITH sums AS (
    SELECT
        node, model, tenant, {others}
        count(*) AS retries,
        sum(prompt_tokens) AS prompt_tokens,
        sum(reprocessed_tokens) AS reprocessed_tokens,
        count_if(estimated) AS estimated_retries,
        sum(duration_ms) * 1000 AS retry_microseconds,
        count(remote_cost) AS charged_retries,
        sum(remote_cost) AS remote_retry_cost,
        sum(wasted_gpu_seconds) AS wasted_gpu_seconds,
        sum(wasted_gpu_cost::DECIMAL(38, 12)) AS wasted_gpu_cost,
        sum(wasted_cost) AS wasted_cost
    FROM retries
    GROUP BY ALL
),
joined AS (
    FROM (FROM totals UNION ALL BY NAME FROM sums) LEFT JOIN caches USING (node, model)
)
SELECT
    {by},
    sum(calls)::BIGINT AS calls,
    coalesce(sum(retries), 0)::BIGINT AS retries,
    round(coalesce(sum(retries), 0) / sum(calls), 6) AS retry_rate,
    coalesce(sum(prompt_tokens), 0)::BIGINT AS retry_prompt_tokens,
    coalesce(sum(reprocessed_tokens), 0)::BIGINT AS reprocessed_tokens,
    round(sum(reprocessed_tokens) / nullif(sum(prompt_tokens), 0), 6) AS reprocessed_share,
    coalesce(sum(estimated_retries) > 0, false) AS estimated,
    round(coalesce(sum(wasted_gpu_seconds), 0), 3) AS wasted_gpu_seconds,
    sum(wasted_gpu_cost) AS wasted_gpu_cost,
    -- A local call with no price is stored at 0, which would make its retries look free.
    CASE WHEN sum(cost) > 0 OR sum(wasted_cost) > 0 THEN sum(wasted_cost) END AS wasted_cost,
    -- Remote calls cost their charges, and local ones their time.
    round(coalesce(
        CASE WHEN sum(charged_retries) = sum(retries)
            THEN sum(remote_retry_cost) / nullif(sum(cost) - sum(remote_retry_cost), 0) END,
        sum(retry_microseconds) / nullif(sum(microseconds) - sum(retry_microseconds), 0)
    ) * nullif(sum(calls) - sum(retries), 0) / sum(retries), 3) AS retry_cost_ratio,
    arg_min(cache, list_position($worst_first, cache)) AS cache,
    min(cache_stopped_since) AS cache_stopped_since
FROM joined
GROUP BY {by}
ORDER BY retries DESC, {by}
