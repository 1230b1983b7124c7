-- A `Throttling` for each GPU that has samples in the range, and its name.
WITH samples AS (
    SELECT
        *,
        CASE WHEN coalesce(utilization, 1) >= $working_min THEN epoch(ended_at - started_at) ELSE 0 END AS seconds,
        -- A sender that gives only the reasons means that they held throughout.
        seconds * coalesce(heat_throttled_share, contains(throttle_reasons, 'thermal')::INTEGER, 0) AS hot_s,
        seconds * coalesce(power_throttled_share, contains(throttle_reasons, 'power')::INTEGER, 0) AS power_s,
        CASE WHEN contains(throttle_reasons, 'power_brake') THEN power_s ELSE 0 END AS braked_s
    FROM {samples}
    WHERE ended_at > $since AND started_at < $until
)
SELECT
    node, gpu,
    max(hardware) AS hardware,
    max(ended_at) AS last_at,
    sum(seconds) AS working_s,
    sum(hot_s) AS hot_s,
    sum(braked_s) AS braked_s,
    sum(power_s - braked_s) AS capped_s,
    sum(CASE WHEN power_limit_watts >= default_power_limit_watts THEN power_s - braked_s ELSE 0 END)
        AS capped_at_default_s
FROM samples
GROUP BY node, gpu
ORDER BY node, gpu
