-- The local calls. One that no proxy saw gets its concurrency here: the mean number on the node while it ran.
WITH observed AS NOT MATERIALIZED (
    SELECT *, epoch_us(sent_at) - coalesce(server_queued_ms * 1000, 0)::BIGINT AS from_us, epoch_us(ended_at) AS to_us
    FROM {measured}
    WHERE seen_by IS NOT NULL AND locality = 'local'
),
changes AS (
    SELECT node, at_us, sum(sum(change)) OVER (PARTITION BY node ORDER BY at_us) AS calls
    FROM (SELECT node, unnest([from_us, to_us]) AS at_us, unnest([1, -1]) AS change FROM observed WHERE from_us < to_us)
    GROUP BY node, at_us
),
-- The time that all calls together had spent on the node by each change.
spent AS (
    SELECT node, at_us, sum(call_us) OVER (PARTITION BY node ORDER BY at_us) AS call_us
    FROM (
        SELECT node, at_us, coalesce(lag(calls) OVER so_far * (at_us - lag(at_us) OVER so_far), 0) AS call_us
        FROM changes
        WINDOW so_far AS (PARTITION BY node ORDER BY at_us)
    )
)
SELECT * FROM {measured} WHERE seen_by IS NULL
UNION ALL BY NAME
SELECT observed.* EXCLUDE (from_us, to_us) REPLACE ((by_end.call_us - by_start.call_us) / nullif(to_us - from_us, 0) AS concurrency)
FROM observed
LEFT JOIN spent AS by_start ON by_start.node = observed.node AND by_start.at_us = from_us
LEFT JOIN spent AS by_end ON by_end.node = observed.node AND by_end.at_us = to_us
