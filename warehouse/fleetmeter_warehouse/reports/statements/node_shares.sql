SELECT
    {day} AS day,
    node,
    tenant,
    provider,
    model,
    CAST(sum(gpu_seconds) * 1000000 AS HUGEINT) AS gpu_microseconds,
    CAST(CAST(sum(cost) AS DECIMAL(25, 12)) * 1000000000000 AS HUGEINT) AS picos
FROM (
    {gpu_cost}
)
GROUP BY ALL
ORDER BY ALL
