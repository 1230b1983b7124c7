-- One row for each call's share of a node's day. With idle time, they add up to gpu_cost, to within their rounding.
-- day: The day, in the billing zone. A call that runs across midnight has a row on each side
-- node: The node whose GPUs it used. A call to a server that spans nodes has a row for each
-- gpu_seconds: Its share of the time of the GPUs that it ran on
-- prompt_gpu_seconds: The part of that for its prompt
-- decode_gpu_seconds: The part for its reply
-- equal_gpu_seconds: The part that it got as an equal share: it had no token counts, or its month was closed that way
-- cost: That share of what the node cost
WITH spans AS MATERIALIZED (
    {node_spans}
)
SELECT
    * EXCLUDE (whole_ps, prompt_ps, equal_ps, picos),
    CAST((whole_ps + 500000) // 1000000 AS DECIMAL(24, 0)) * 0.000001 AS gpu_seconds,
    CAST(prompt_ps // 1000000 AS DECIMAL(24, 0)) * 0.000001 AS prompt_gpu_seconds,
    CAST((equal_ps + 500000) // 1000000 AS DECIMAL(24, 0)) * 0.000001 AS equal_gpu_seconds,
    gpu_seconds - prompt_gpu_seconds - equal_gpu_seconds AS decode_gpu_seconds,
    CAST(picos AS DECIMAL(26, 0)) * 0.000000000001 AS cost
FROM (
    SELECT
        day,
        id,
        ended_at,
        {dimensions},
        head,
        any_value(tags) AS tags,
        sum(ps * micro_gpus // 1000000) AS whole_ps,
        coalesce(sum(CAST(prompt_picoseconds AS HUGEINT) * own // whole * micro_gpus // 1000000), 0) AS prompt_ps,
        coalesce(sum(ps * micro_gpus // 1000000) FILTER (prompt_picoseconds IS NULL), 0) AS equal_ps,
        sum((ps * price + per // 2) // per) AS picos
    FROM (
        SELECT *, CAST(picoseconds AS HUGEINT) * own // whole AS ps
        FROM (
            {span_shares}
        )
    )
    GROUP BY ALL
)
