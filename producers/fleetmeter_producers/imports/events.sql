-- The staged rows as NDJSON. Identical rows are separate calls, told apart by their rank in the file.
WITH twins AS (
    SELECT line, row_number() OVER (PARTITION BY digest ORDER BY line) AS rank
    FROM staged
    WHERE digest IS NOT NULL
    QUALIFY rank > 1
)
SELECT line, concat({events}) AS events
FROM (
    SELECT *, coalesce(id, concat(digest, '-', coalesce(rank, 1))) AS call_id
    FROM (SELECT * FROM staged LEFT JOIN twins USING (line) ORDER BY ended_at, line)
)
