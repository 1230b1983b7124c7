-- Each card's means over the samples that ended in the range, weighted by their lengths.
WITH samples AS (
    SELECT *, epoch(ended_at - started_at) AS seconds
    FROM {samples}
    WHERE {in_range} AND ($node IS NULL OR node = $node)
)
SELECT
    node, gpu,
    max(hardware) AS hardware,
    max(ended_at) AS last_sampled_at,
    sum(utilization * seconds) / nullif(sum(seconds) FILTER (utilization IS NOT NULL), 0) AS utilization,
    sum(power_watts * seconds) / nullif(sum(seconds) FILTER (power_watts IS NOT NULL), 0) AS power_watts,
    sum(energy_joules) / 3.6e6 AS kwh,
    max(temperature_celsius) AS temperature_celsius_max,
    arg_max(memory_used_bytes, ended_at) AS memory_used_bytes,
    max(memory_total_bytes) AS memory_total_bytes,
    arg_max_null(throttle_reasons, ended_at) AS throttle_reasons
FROM samples
GROUP BY node, gpu
ORDER BY node, gpu
