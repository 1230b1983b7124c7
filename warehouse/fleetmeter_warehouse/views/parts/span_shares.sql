-- The rows of the split that fall in `spans`. Of the node's GPUs, a row's server had `own` parts in `whole`.
SELECT
    *,
    coalesce(CAST(assigned_gpus * 1000000 AS BIGINT), 0) AS assigned,
    coalesce(CAST(server_gpus * 1000000 AS BIGINT), greatest(micro_gpus - assigned, 0)) AS own,
    -- Servers that were given more than the node has get less, in proportion.
    greatest(micro_gpus, assigned) AS whole
FROM (
    SELECT *, epoch_us(ran_until) - 1 AS last_us, last_us // 86400000000 AS utc_day
    FROM (FROM {gpu_split} UNION ALL BY NAME FROM {summed_split})
)
JOIN (SELECT *, unnest(range(from_us // 86400000000, to_us // 86400000000 + 1)) AS utc_day FROM spans)
    USING (node, utc_day)
WHERE last_us >= from_us AND last_us < to_us
