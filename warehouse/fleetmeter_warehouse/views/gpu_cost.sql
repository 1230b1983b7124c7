-- One row for each tenant's and model's share of a node's day, and one for its idle time. They add up to its bill.
-- day: The day, in the billing zone. Only time for which the node has a cost is here, up to now
-- node: The node
-- tenant: Whose calls ran. Null for idle time
-- provider: The model's provider. Null for idle time
-- model: The model. Null for idle time
-- gpu_seconds: The node's time, each instant split equally among the local calls running on it, times its GPUs
-- cost: That share of what the node cost
WITH spans AS MATERIALIZED (
    {node_spans}
),
-- A whole quarter hour that only one compacted file touches is in that file's summary. The rest is swept here.
slots AS MATERIALIZED (
    SELECT
        span,
        node,
        quarter,
        greatest(from_us, quarter * 900000000) AS opens_us,
        least(to_us, (quarter + 1) * 900000000) AS closes_us,
        alone AND closes_us - opens_us = 900000000 AS summarized
    FROM (
        SELECT node, quarter, quarter // 96 AS utc_day, count(*) = 1 AND count(picoseconds) = 1 AS alone
        FROM (
            SELECT node, epoch_us(starts_at) // 900000000 AS quarter, picoseconds FROM {gpu_share} WHERE tenant IS NULL
            UNION ALL
            SELECT node, unnest(range(epoch_us(sent_at) // 900000000, epoch_us(ended_at) // 900000000 + 1)), NULL
            FROM {loose_call}
            WHERE {occupying}
        )
        GROUP BY node, quarter
    )
    JOIN (SELECT *, unnest(range(from_us // 86400000000, to_us // 86400000000 + 1)) AS utc_day FROM spans)
        USING (node, utc_day)
    WHERE from_us < (quarter + 1) * 900000000 AND to_us > quarter * 900000000
),
pieces AS (
    SELECT span, quarter, tenant, provider, model, greatest(sent_us, opens_us) AS from_us, least(ended_us, closes_us) AS to_us
    FROM (
        SELECT *, unnest(range(sent_us // 900000000, ended_us // 900000000 + 1)) AS quarter
        FROM (
            SELECT node, tenant, provider, model, epoch_us(sent_at) AS sent_us, epoch_us(ended_at) AS ended_us
            FROM {call}
            WHERE {occupying}
        )
        -- This only spares most calls the cutting.
        WHERE sent_us // 900000000 < ended_us // 900000000
            OR sent_us // 900000000 IN (SELECT quarter FROM slots WHERE NOT summarized)
    )
    JOIN (FROM slots WHERE NOT summarized) USING (node, quarter)
    WHERE sent_us < closes_us AND ended_us > opens_us
),
shares AS (
    SELECT span, tenant, provider, model, sum(ps) AS ps
    FROM (
        {sweep}
        UNION ALL
        SELECT span, tenant, provider, model, picoseconds
        FROM (SELECT *, epoch_us(starts_at) // 900000000 AS quarter FROM {gpu_share} WHERE tenant IS NOT NULL)
        JOIN (FROM slots WHERE summarized) USING (node, quarter)
        UNION ALL
        SELECT span, NULL, NULL, NULL, 0 FROM spans
    )
    GROUP BY span, tenant, provider, model
),
-- The rows of a span are laid end to end, idle time last, and only their ends are rounded, so nothing gets lost.
laid AS (
    SELECT
        *,
        sum(ps) OVER (PARTITION BY span ORDER BY tenant NULLS LAST, provider, model ROWS UNBOUNDED PRECEDING) - ps AS start_ps,
        CASE WHEN tenant IS NULL THEN (to_us - from_us) * 1000000 ELSE start_ps + ps END AS end_ps
    FROM shares JOIN spans USING (span)
)
SELECT
    day,
    node,
    tenant,
    provider,
    model,
    CAST(sum((end_ps * gpus + 500000) // 1000000 - (start_ps * gpus + 500000) // 1000000) AS DECIMAL(24, 0))
        * 0.000001 AS gpu_seconds,
    CAST(sum(
        (end_ps * picos_per_hour + 1800000000000000) // 3600000000000000
        - (start_ps * picos_per_hour + 1800000000000000) // 3600000000000000
    ) AS DECIMAL(26, 0)) * 0.000000000001 AS cost
FROM laid
GROUP BY day, node, tenant, provider, model
