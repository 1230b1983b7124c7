-- Each node's day, divided by payer and by the columns `label_0`, `label_1` and so on. Idle time has no tenant.
WITH spans AS MATERIALIZED (
    {node_spans}
),
shares AS (
    SELECT span, tenant, provider, model, {label_names}sum(ps) AS ps, sum(tokens) AS tokens
    FROM (
        SELECT span, tenant, provider, model, {labels}sum(picoseconds) * own // whole AS ps, sum(tokens) AS tokens
        FROM (
            {span_shares}
        )
        GROUP BY span, tenant, provider, model, {label_names}own, whole
        UNION ALL BY NAME
        SELECT span, 0 AS ps FROM spans
    )
    GROUP BY span, tenant, provider, model, {label_names}
),
-- The rows of a span are laid end to end, idle time last, and only their ends are rounded, so nothing gets lost.
laid AS (
    SELECT
        *,
        CAST(to_us - from_us AS HUGEINT) * 1000000 AS length_ps,
        sum(ps) OVER (
            PARTITION BY span ORDER BY tenant NULLS LAST, {label_names}provider, model ROWS UNBOUNDED PRECEDING
        ) AS reached_ps,
        least(reached_ps - ps, length_ps) AS start_ps,
        CASE WHEN tenant IS NULL THEN length_ps ELSE least(reached_ps, length_ps) END AS end_ps
    FROM shares JOIN spans USING (span)
)
SELECT
    day,
    node,
    tenant,
    provider,
    model,
    {label_names}
    sum(
        (end_ps * micro_gpus + 500000000000) // 1000000000000 - (start_ps * micro_gpus + 500000000000) // 1000000000000
    ) AS gpu_microseconds,
    sum(((paid_ps + end_ps) * price + per // 2) // per - ((paid_ps + start_ps) * price + per // 2) // per) AS picos,
    coalesce(sum(tokens), 0) AS tokens
FROM laid
GROUP BY ALL
