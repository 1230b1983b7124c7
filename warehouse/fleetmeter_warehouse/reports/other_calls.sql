-- The lines of `file` that are stored. And, with no line, the time that the other calls of each hour and model span.
WITH stored AS (
    SELECT
        line,
        stored.provider,
        coalesce(served_model, stored.model) AS model,
        epoch_us(ended_at) AS end_us,
        epoch_us(summed_since) AS summed_us,
        epoch_us(coalesce(summed_since, sent_at, ended_at)) AS start_us,
        import_id IS NOT NULL AND regexp_matches(stored.id, '^[0-9a-f]+-[0-9]+$') AS has_hashed_id,
        has_hashed_id AND summed_calls IS NULL AS is_from_plain_log,
        -- A provider's clock and a proxy's differ a little, which matters only when single calls are compared.
        CASE WHEN (SELECT bool_or(is_sum) FROM file) THEN 0 WHEN import_id IS NULL THEN 60000000 ELSE 1 END AS slack_us
    FROM (FROM {call} WHERE {served}) AS stored
    LEFT JOIN file ON file.id = stored.id AND file.node = stored.node AND ended_us = epoch_us(ended_at)
    -- Another part of a log whose calls have ids of their own holds other calls than this part.
    WHERE line IS NOT NULL OR import_id IS NULL OR has_hashed_id
        OR stored.node NOT IN (SELECT node FROM file WHERE NOT is_sum)
)
SELECT
    line,
    provider,
    -- Read as a plain log, as it was by earlier releases, LiteLLM's has its own prefix before each model.
    unnest(list_distinct([model, if(is_from_plain_log, regexp_replace(model, '^[^/]*/', ''), model)])) AS model,
    since_us,
    until_us
FROM (
    SELECT
        line,
        provider,
        model,
        is_from_plain_log,
        min(start_us - slack_us) AS since_us,
        max(greatest(coalesce(2 * end_us - summed_us, end_us), start_us + 1) + slack_us) AS until_us
    FROM stored
    GROUP BY line, provider, model, is_from_plain_log, end_us // 3600000000
)
