-- With a key of one's own, OpenRouter charges only its fee, and the model's provider bills the rest.
SELECT
    line,
    generation_id AS id,
    'openrouter' AS provider,
    model_permaslug AS model,
    api_key_name AS tenant,
    user,
    CASE WHEN cancelled THEN 'cancelled' WHEN finish_reason_normalized = 'error' THEN 'error' ELSE 'ok' END AS outcome,
    streamed,
    if(generation_time_ms IS NULL, NULL, created_at) AS sent_at,
    created_at + to_milliseconds(coalesce(generation_time_ms, 0)) AS ended_at,
    tokens_prompt AS input_tokens,
    tokens_cached AS cached_tokens,
    -- Some providers leave reasoning out of the completion's count, though they bill it.
    if(tokens_reasoning > tokens_completion, tokens_completion + tokens_reasoning, tokens_completion) AS output_tokens,
    tokens_reasoning AS reasoning_tokens,
    plus(cost_total, byok_usage_inference) AS reported_cost
FROM cells
