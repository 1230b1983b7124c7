-- One row for each stretch of a day in which a node had one cost, up to now. They add up to the hardware bill.
-- day: The day, in the billing zone
-- node: The node
-- starts_at: When the stretch began
-- ends_at: When it ended
-- gpus: How many GPUs the node had
-- hours: The stretch's length
-- per_gpu_hour: The rate. For a node with a monthly cost, what that comes to in this month
-- cost: What the node cost in the stretch
SELECT
    day,
    node,
    make_timestamptz(from_us) AS starts_at,
    make_timestamptz(to_us) AS ends_at,
    micro_gpus / 1e6 AS gpus,
    (to_us - from_us) / 3.6e9 AS hours,
    CAST((2 * price * 3600000000000000 // per * 1000000 // micro_gpus + 1) // 2 AS DECIMAL(26, 0)) * 0.000000000001
        AS per_gpu_hour,
    CAST(
        ((paid_ps + CAST(to_us - from_us AS HUGEINT) * 1000000) * price + per // 2) // per
            - (paid_ps * price + per // 2) // per
        AS DECIMAL(26, 0)
    ) * 0.000000000001 AS cost
FROM (
    {node_spans}
)
