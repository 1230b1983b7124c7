-- The time that each server's calls ran in each cell of a fixed grid, whatever cell they ended in.
WITH spans AS (
    SELECT
        node, provider, model,
        greatest(epoch_us(sent_at), epoch_us(ended_at) - $reach_us) AS from_us,
        epoch_us(ended_at) AS to_us
    FROM {calls}
    WHERE sent_at < ended_at AND {conditions}
), parts AS (
    SELECT *, unnest(range(from_us - from_us % $cell_us, to_us, $cell_us)) AS cell_us FROM spans
)
SELECT node, provider, model, cell_us, sum(least(to_us, cell_us + $cell_us) - greatest(from_us, cell_us))::BIGINT AS us
FROM parts
GROUP BY ALL
