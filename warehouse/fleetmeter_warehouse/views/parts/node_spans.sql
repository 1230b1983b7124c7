-- Each stretch of one billing day in which a node had one cost, up to now.
SELECT row_number() OVER (ORDER BY node, from_us) AS span, *
FROM (
    SELECT
        node,
        CAST(midnight AS DATE) AS day,
        gpus,
        picos_per_hour,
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
            SELECT *, greatest(valid_from, {since}) AS starts, least(valid_until, {until}, now()) AS ends
            FROM {node_cost_periods}
        )
    )
)
WHERE from_us < to_us
