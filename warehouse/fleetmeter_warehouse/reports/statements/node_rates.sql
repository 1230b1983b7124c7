-- The days of the view node_costs, added up for each rate that a node had.
SELECT
    node,
    min(starts_at) AS since,
    max(ends_at) AS until,
    gpus,
    per_gpu_hour,
    CAST(sum(epoch_us(ends_at) - epoch_us(starts_at)) AS BIGINT) AS microseconds,
    sum(cost) AS cost
FROM (
    {days}
)
GROUP BY ALL
ORDER BY node, since
