SELECT
    line,
    'openrouter' AS provider,
    coalesce(slug, model) AS model,
    date AS summed_since,
    middle(date, date + length) AS ended_at,
    coalesce(requests, 0) AS summed_calls,
    prompt_tokens AS input_tokens,
    if(reasoning_tokens > completion_tokens, completion_tokens + reasoning_tokens, completion_tokens) AS output_tokens,
    reasoning_tokens,
    plus(usage, byok_usage) AS reported_cost
FROM (SELECT *, span(date) AS length FROM cells)
WHERE requests <> 0 OR reported_cost <> 0
