-- The staged rows with their ids. Identical rows are separate calls, told apart by their rank in the file.
CREATE VIEW calls AS
WITH twins AS (
    SELECT line, row_number() OVER (PARTITION BY digest ORDER BY line) AS rank
    FROM staged
    WHERE digest IS NOT NULL
    QUALIFY rank > 1
)
SELECT * REPLACE ({replaced}), coalesce(id, concat(digest, '-', coalesce(rank, 1))) AS call_id
FROM staged LEFT JOIN twins USING (line)
