-- Each stretch of one billing day in which a node had one cost, up to now.
SELECT row_number() OVER (ORDER BY node, from_us) AS span, *
FROM (
    SELECT
        node,
        CAST(midnight AS DATE) AS day,
        gpus,
        gpus * CAST(per_gpu_hour * 1000000000000 AS HUGEINT) AS picos_per_hour,
        -- Where the clocks change, midnight may come twice or never, but a day always has a last second.
        greatest(epoch_us(starts), epoch_us(timezone({billing_zone}, midnight - INTERVAL 1 SECOND)) + 1000000) AS from_us,
        least(epoch_us(ends), epoch_us(timezone({billing_zone}, midnight + INTERVAL 86399 SECOND)) + 1000000) AS to_us
    FROM (
        SELECT
            *,
            unnest(range(
                date_trunc('day', timezone({billing_zone}, starts))::TIMESTAMP,
                timezone({billing_zone}, ends) + INTERVAL 1 DAY,
                INTERVAL 1 DAY
            )) AS midnight
        FROM (
            SELECT
                node,
                CAST(body ->> 'gpus' AS BIGINT) AS gpus,
                CAST(body ->> 'per_gpu_hour' AS DECIMAL(24, 12)) AS per_gpu_hour,
                greatest(valid_from, {since}) AS starts,
                least(
                    CAST(body ->> 'valid_until' AS TIMESTAMPTZ),
                    -- A record that was corrected ends where it starts.
                    lead(valid_from) OVER (PARTITION BY node ORDER BY valid_from, set_at, id),
                    {until},
                    now()
                ) AS ends
            FROM (
                SELECT *, body ->> 'node' AS node, CAST(body ->> 'valid_from' AS TIMESTAMPTZ) AS valid_from
                FROM {control}
                WHERE type = 'node_cost'
            )
        )
    )
)
WHERE from_us < to_us
