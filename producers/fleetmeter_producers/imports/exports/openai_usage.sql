-- A day without calls is a row of empty cells. The input includes the cache.
SELECT
    line,
    'openai' AS provider,
    model,
    coalesce(project_name, project_id) AS tenant,
    user_id AS user,
    members({provider_key: api_key_id}) AS tags,
    start_time AS summed_since,
    middle(start_time, end_time) AS ended_at,
    coalesce(num_model_requests, 0) AS summed_calls,
    input_tokens,
    input_cached_tokens AS cached_tokens,
    input_cache_write_tokens AS cache_write_tokens,
    output_tokens,
    if(batch, 'batch', service_tier) AS service_tier,
    members({
        input_audio_tokens: nullif(plus(input_audio_tokens, input_cached_audio_tokens), 0),
        cached_audio_tokens: nullif(input_cached_audio_tokens, 0),
        output_audio_tokens: nullif(output_audio_tokens, 0),
        input_image_tokens: nullif(plus(input_image_tokens, input_cached_image_tokens), 0),
        cached_image_tokens: nullif(input_cached_image_tokens, 0),
        output_image_tokens: nullif(output_image_tokens, 0)
    }) AS quantities
FROM cells
WHERE num_model_requests <> 0 OR input_tokens <> 0 OR output_tokens <> 0
