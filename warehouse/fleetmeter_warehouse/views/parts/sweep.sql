-- Rows whose `ps` add up to each payer's picoseconds, from the `pieces` of the calls in each quarter hour. The running
-- sum is what a call would have earned since the quarter began, so a call's share is that at its end less at its start.
SELECT
    span,
    tenant,
    provider,
    model,
    -step * CAST(sum(gained_ps) OVER (PARTITION BY span, quarter ORDER BY at_us) AS BIGINT) AS ps
FROM (
    SELECT
        *,
        coalesce(
            (at_us - lag(at_us) OVER edges) * 1000000 // nullif(CAST(sum(step) OVER edges AS BIGINT) - step, 0), 0
        ) AS gained_ps
    FROM (SELECT *, unnest([from_us, to_us]) AS at_us, unnest([1, -1]) AS step FROM pieces)
    WINDOW edges AS (PARTITION BY span, quarter ORDER BY at_us ROWS UNBOUNDED PRECEDING)
)
