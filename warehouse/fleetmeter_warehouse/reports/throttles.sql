-- Throttles counted by the minute, hour or day of the range's zone.
SELECT
    -- Days are cut by the zone's clock. Shorter spans are cut by time elapsed, since an autumn hour comes twice.
    CASE
        WHEN $bucket = 'day' THEN timezone($zone, date_trunc('day', timezone($zone, ended_at)))
        ELSE ended_at - (timezone($zone, ended_at) - date_trunc($bucket, timezone($zone, ended_at)))
    END AS bucket,
    provider,
    credential,
    status,
    count(*) AS count
FROM {throttles}
WHERE {in_range}
GROUP BY ALL
ORDER BY ALL
