-- The `totals` of each node, model and tenant, beside the sums over its `retries`.
WITH sums AS (
    SELECT
        retries.node, model, tenant,
        count(*) AS retries,
        sum(prompt_tokens) AS prompt_tokens,
        sum(reprocessed_tokens) AS reprocessed_tokens,
        count_if(estimated) AS estimated_retries,
        count(node_seconds) AS timed_retries,
        sum(node_seconds) AS retry_node_seconds,
        count_if(cost > 0) AS charged_retries,
        sum(cost) AS retry_cost,
        sum(wasted_node_seconds * coalesce(gpus, 1)) AS wasted_gpu_seconds,
        sum((wasted_node_seconds * gpus)::DECIMAL(20, 6) * per_gpu_hour) AS wasted_gpu_cost_times_3600,
        sum(wasted_cost) AS wasted_cost
    FROM retries
    LEFT JOIN rates ON retries.node = rates.node AND ended_at >= rates.since AND ended_at < rates.until
    GROUP BY ALL
),
joined AS (
    FROM totals LEFT JOIN sums USING (node, model, tenant) LEFT JOIN caches USING (node, model)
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
    sum(wasted_gpu_cost_times_3600) AS wasted_gpu_cost,
    sum(wasted_cost) AS wasted_cost,
    -- By the node's time where the calls were local, and else by their charges.
    round(coalesce(
        sum(retry_node_seconds) / nullif(sum(timed_retries), 0)
            / nullif((sum(node_seconds) - sum(retry_node_seconds)) / nullif(sum(timed_calls) - sum(timed_retries), 0), 0),
        sum(retry_cost) / nullif(sum(charged_retries), 0)
            / nullif((sum(cost) - sum(retry_cost)) / nullif(sum(charged_calls) - sum(charged_retries), 0), 0)
    ), 3) AS retry_cost_ratio,
    arg_min(cache, list_position($worst_first, cache)) AS cache,
    min(cache_stopped_since) AS cache_stopped_since
FROM joined
GROUP BY {by}
ORDER BY retries DESC, {by}
