-- Calls that may lack a price, a sent_at or their node's cost. A failed attempt with no tokens did no work.
WITH calls AS NOT MATERIALIZED (
    SELECT *, greatest(summed_calls, 1) AS weight, sent_at IS NOT NULL OR summed_microseconds IS NOT NULL AS has_times
    FROM {call}
    WHERE {in_range} AND {served}
        AND (outcome = 'ok' OR has_times OR coalesce(input_tokens, 0) + coalesce(output_tokens, 0) > 0)
),
doubtful AS (
    SELECT tenant, provider, model, node, locality, ended_at, weight, if(cost = 0, 'free', 'no_price') AS kind
    FROM calls
    WHERE ({any_unpriced} AND cost IS NULL) OR ({all_by_price} AND locality = 'local' AND cost = 0)
    UNION ALL
    SELECT tenant, provider, model, node, locality, ended_at, weight, 'no_times'
    FROM calls
    WHERE {any_untimed} AND NOT has_times
    UNION ALL
    SELECT tenant, provider, model, node, locality, ended_at, weight, 'no_node_cost'
    FROM (FROM calls WHERE locality = 'local' AND {on_uncosted_node}) AS calls
    ANTI JOIN costed
        ON calls.node = costed.node AND epoch_us(ended_at) >= from_us AND epoch_us(coalesce(sent_at, ended_at)) < to_us
)
SELECT
    tenant,
    provider,
    model,
    node,
    locality = 'local' AS local,
    kind,
    {stretch} AS stretch_us,
    min(ended_at) AS first_ended_at,
    CAST(sum(weight) AS BIGINT) AS calls
FROM doubtful
GROUP BY ALL
