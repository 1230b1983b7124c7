-- What the busy cost of each group is made of. A rate is the mean over the GPU-seconds that it was fitted for.
WITH spans AS MATERIALIZED (
    {node_spans}
),
shares AS (
    SELECT
        *,
        own / whole AS part,
        coalesce(summed_calls, CAST(tokens IS NOT NULL AS BIGINT)) AS counted,
        picoseconds * part * micro_gpus / 1e18 AS gpu_s,
        prompt_picoseconds * part * micro_gpus / 1e18 AS prompt_s
    FROM (
        {span_shares}
    )
    WHERE {filters}
)
SELECT
    {labels}
    CAST(sum(counted) AS BIGINT) AS calls,
    round(sum(gpu_s), 6) AS gpu_seconds,
    round(coalesce(sum(prompt_s), 0), 6) AS prompt_gpu_seconds,
    round(coalesce(sum(gpu_s - prompt_s), 0), 6) AS decode_gpu_seconds,
    round(coalesce(sum(gpu_s) FILTER (prompt_s IS NULL), 0), 6) AS equal_gpu_seconds,
    CAST(sum(if(prompt_s IS NULL, counted, 0)) AS BIGINT) AS equal_share_calls,
    round(weighted_avg(prompt_rate, gpu_s) * 1e3, 6) AS ms_per_prompt_token,
    round(weighted_avg(attention_rate, gpu_s) * 1e9, 6) AS ns_per_prompt_token_pair,
    round(weighted_avg(steps_rate, gpu_s) * 1e3, 6) AS ms_per_step,
    round(weighted_avg(context_rate, gpu_s) * 1e6, 6) AS us_per_context_token
FROM shares
GROUP BY ALL
HAVING count(*) > 0
ORDER BY ALL
