-- The lines of `file` that are stored. And, with no line, the time that the other calls of each hour and model span.
WITH stored AS (
    SELECT
        line,
        stored.provider,
        coalesce(served_model, stored.model) AS model,
        epoch_us(ended_at) AS end_us,
        epoch_us(summed_since) AS summed_us,
        epoch_us(coalesce(summed_since, sent_at, ended_at)) AS start_us,
        -- A provider's clock and a proxy's differ a little, which matters only when single calls are compared.
        if(import_id IS NULL AND NOT (SELECT bool_or(is_sum) FROM file), 60000000, 0) AS slack_us
    FROM (FROM {call} WHERE {served}) AS stored
    LEFT JOIN file ON file.id = stored.id AND file.node = stored.node AND ended_us = epoch_us(ended_at)
    -- Another part of a log whose calls have ids of their own, and not hashes, holds other calls than this part.
    WHERE line IS NOT NULL OR NOT (
        import_id IS NOT NULL
        AND stored.node IN (SELECT node FROM file WHERE NOT is_sum)
        AND NOT regexp_matches(stored.id, '^[0-9a-f]+-[0-9]+$')
    )
)
SELECT
    line,
    provider,
    model,
    min(start_us - slack_us) AS since_us,
    max(greatest(coalesce(2 * end_us - summed_us, end_us), start_us + 1) + slack_us) AS until_us
FROM stored
GROUP BY line, provider, model, end_us // 3600000000
