-- For each server and each edge of a grid: how long the calls that were running at that edge had run by then.
WITH spans AS (
    SELECT node, provider, model, epoch_us(sent_at) AS from_us, epoch_us(ended_at) AS to_us
    FROM {calls}
    WHERE {conditions}
), crossings AS (
    SELECT
        *,
        unnest(
            range(greatest((from_us // $cell_us + 1) * $cell_us, $first_us), least(to_us, $last_us) + 1, $cell_us)
        ) AS edge_us
    FROM spans
    WHERE from_us // $cell_us < to_us // $cell_us
)
SELECT node, provider, model, edge_us, sum(edge_us - from_us)::BIGINT AS us
FROM crossings
GROUP BY ALL
