-- Each stretch of one billing day in which a node had one cost, up to now. A picosecond costs `price` over `per`.
SELECT row_number() OVER (ORDER BY node, from_us) AS span, *
FROM (
    SELECT
        node,
        CAST(midnight AS DATE) AS day,
        micro_gpus,
        -- Where the clocks change, midnight may come twice or never, but a day always has a last second.
        greatest(epoch_us(starts), epoch_us(timezone({billing_zone}, midnight - INTERVAL 1 SECOND)) + 1000000) AS from_us,
        least(epoch_us(ends), epoch_us(timezone({billing_zone}, midnight + INTERVAL 86399 SECOND)) + 1000000) AS to_us,
        coalesce(micros_per_month, picos_per_hour) AS price,
        CASE WHEN micros_per_month IS NULL THEN 3600000000000000 ELSE month_to_us - month_from_us END AS per,
        -- A monthly cost is rounded from the month's start on, so that its days add up to it exactly.
        CASE WHEN micros_per_month IS NULL THEN 0 ELSE CAST(from_us - month_from_us AS HUGEINT) * 1000000 END AS paid_ps
    FROM (
        SELECT
            *,
            date_trunc('month', midnight)::TIMESTAMP - INTERVAL 1 SECOND AS eve,
            epoch_us(timezone({billing_zone}, eve)) + 1000000 AS month_from_us,
            epoch_us(timezone({billing_zone}, last_day(midnight) + INTERVAL 86399 SECOND)) + 1000000 AS month_to_us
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
)
WHERE from_us < to_us AND NOT list_has_any({unsplit_days}, [from_us // 86400000000, (to_us - 1) // 86400000000])
