-- One row for each run of calls that a node's spool wrote and the ledger lacks.
-- node: The node whose spool wrote them
-- calls: How many are missing
-- since: They were written after this
-- until: They were written before this
SELECT node, first_call - reached AS calls, least(since, started_at) AS since, greatest(since, started_at) AS until
FROM (
    SELECT
        *,
        coalesce(max(end_call) OVER earlier, 0) AS reached,
        coalesce(max(ended_at) OVER earlier, opened_at) AS since
    FROM {spool_count}
    WINDOW earlier AS (
        PARTITION BY node, record_key, opened_at ORDER BY first_call, started_at
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
)
WHERE first_call > reached
