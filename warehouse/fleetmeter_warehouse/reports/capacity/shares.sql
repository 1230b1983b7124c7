-- The `troubled` calls, with their shares of GPU time and cost where their nodes have a cost.
WITH spans AS MATERIALIZED (
    {node_spans}
),
shares AS (
    SELECT
        coalesce(head, node) AS node,
        id,
        ended_at,
        sum(picoseconds * (own / whole) * micro_gpus) / 1e18 AS gpu_s,
        sum(picoseconds * (own / whole) * (price / per)) / 1e12 AS gpu_cost,
        sum(prompt_picoseconds) / nullif(sum(picoseconds), 0) AS prompt_part
    FROM (
        {span_shares}
    )
    SEMI JOIN troubled USING (id, ended_at)
    GROUP BY coalesce(head, node), id, ended_at
)
SELECT
    troubled.*,
    -- Without a share, it is taken to have had an equal part of the node with the calls that ran beside it.
    coalesce(gpu_s, duration_ms / 1000 / sharers * coalesce(micro_gpus / 1e6, 1)) AS gpu_s,
    coalesce(gpu_cost, duration_ms / 1000 / sharers * (price / per)) AS gpu_cost,
    prompt_part
FROM troubled
LEFT JOIN shares USING (node, id, ended_at)
LEFT JOIN (SELECT *, unnest(range(from_us // 86400000000, to_us // 86400000000 + 1)) AS utc_day FROM spans) AS spans
    ON troubled.node = spans.node AND epoch_us(ended_at) // 86400000000 = utc_day
    AND epoch_us(ended_at) >= from_us AND epoch_us(ended_at) < to_us
