-- Calls that were served and lack a sent_at or a cost for their node. A failed attempt with no tokens did no work.
WITH calls AS (
    SELECT *, greatest(summed_calls, 1) AS weight
    FROM {call}
    WHERE {in_range} AND {served}
        AND (outcome = 'ok' OR sent_at IS NOT NULL OR coalesce(input_tokens, 0) + coalesce(output_tokens, 0) > 0)
),
-- The few that lack either are found first. Most months have none.
doubtful AS (
    SELECT tenant, provider, model, node, locality, ended_at, weight, true AS untimed
    FROM calls
    WHERE sent_at IS NULL
    UNION ALL
    SELECT tenant, provider, model, node, locality, ended_at, weight, false
    FROM (FROM calls WHERE locality = 'local' AND node NOT IN (SELECT node FROM costed WHERE whole_month)) AS calls
    ANTI JOIN costed
        ON calls.node = costed.node AND epoch_us(ended_at) >= from_us AND epoch_us(coalesce(sent_at, ended_at)) < to_us
)
SELECT
    tenant,
    provider,
    model,
    node,
    locality = 'local' AS local,
    untimed,
    {stretch} AS stretch_us,
    max(ended_at) AS last_ended_at,
    CAST(sum(weight) AS BIGINT) AS calls
FROM doubtful
GROUP BY ALL
