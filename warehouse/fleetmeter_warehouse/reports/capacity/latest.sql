-- For each of the `windows`, the last calls of the upstream that ran the most, in a fixed order.
WITH calls AS (
    SELECT server, upstream, id, {columns}
    FROM {measured} JOIN windows USING (node, model)
    WHERE {on_gpu} AND outcome <> 'error' AND ended_at BETWEEN windows.since AND windows.until
),
busiest AS (
    SELECT server, upstream FROM calls GROUP BY server, upstream
    QUALIFY row_number() OVER (PARTITION BY server ORDER BY count(*) DESC, upstream) = 1
)
SELECT calls.*
FROM calls JOIN busiest ON calls.server = busiest.server AND calls.upstream IS NOT DISTINCT FROM busiest.upstream
QUALIFY row_number() OVER (PARTITION BY calls.server ORDER BY ended_at DESC, id) <= $calls_max
ORDER BY calls.server, ended_at, id
