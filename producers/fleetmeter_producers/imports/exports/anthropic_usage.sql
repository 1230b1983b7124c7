-- The cache stands apart from the input, and calls are not counted.
SELECT
    line,
    'anthropic' AS provider,
    given(coalesce(model_version, model)) AS model,
    given(workspace) AS tenant,
    members({provider_key: given(api_key)}) AS tags,
    usage_date_utc AS summed_since,
    middle(usage_date_utc, usage_date_utc + length) AS ended_at,
    0 AS summed_calls,
    -- The window is written as `≤ 200k` or `0-200k`, and for long prompts as `> 200k` or `200k-1M`.
    if(
        regexp_matches(context_window, '^(>|\d+k ?[-–+])'),
        1000 * TRY_CAST(regexp_extract(context_window, '(\d+)k', 1) AS INTEGER) + 1,
        NULL
    ) AS prompt_tokens_min,
    plus(usage_input_tokens_no_cache, plus(usage_input_tokens_cache_read, written)) AS input_tokens,
    usage_input_tokens_cache_read AS cached_tokens,
    written AS cache_write_tokens,
    usage_output_tokens AS output_tokens,
    CASE WHEN speed = 'fast' THEN 'fast' WHEN usage_type IN ('batch', 'priority') THEN usage_type END AS service_tier,
    if(inference_geo IN ('global', 'not_available'), NULL, given(inference_geo)) AS region,
    members({
        cache_write_1h_tokens: nullif(usage_input_tokens_cache_write_1h, 0),
        web_searches: nullif(web_search_count, 0)
    }) AS quantities
FROM (
    SELECT
        *,
        span(usage_date_utc) AS length,
        coalesce(
            plus(usage_input_tokens_cache_write_5m, usage_input_tokens_cache_write_1h), usage_input_tokens_cache_write
        ) AS written
    FROM cells
)
WHERE input_tokens <> 0 OR output_tokens <> 0 OR web_search_count <> 0
