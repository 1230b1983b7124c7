-- What was metered of remote models on each UTC day, which is how providers count. They do not count failed calls.
SELECT
    DATE '1970-01-01' + CAST(epoch_us(ended_at) // 86400000000 AS INTEGER) AS day,
    provider,
    coalesce(served_model, model) AS model,
    coalesce(sum(cost), 0) AS amount,
    CAST(coalesce(sum(coalesce(summed_calls, 1)) FILTER (outcome <> 'error'), 0) AS BIGINT) AS calls,
    CAST(sum(tokens) AS BIGINT) AS tokens,
    CAST(coalesce(sum(tokens) FILTER (tokens_estimated), 0) AS BIGINT) AS estimated_tokens,
    CAST(sum(if(cost IS NULL AND (outcome <> 'error' OR tokens > 0), greatest(summed_calls, 1), 0)) AS BIGINT)
        AS unpriced_calls
FROM (SELECT *, coalesce(input_tokens, 0) + coalesce(output_tokens, 0) AS tokens FROM {call})
WHERE {in_range} AND {served} AND locality = 'remote'
GROUP BY ALL
