-- The prompt's count includes the cache. A reply from LiteLLM's own cache reached no server, and so has no counts.
SELECT
    line,
    request_id AS id,
    if(is_local, 'local', coalesce(custom_llm_provider, 'litellm')) AS provider,
    if(starts_with(model, custom_llm_provider || '/'), model[length(custom_llm_provider) + 2:], model) AS model,
    if(is_local, nullif(regexp_extract(api_base, '//(?:[^/@]*@)?(\[[^\]]*\]|[^/:]*)', 1), ''), 'litellm') AS node,
    coalesce("metadata.user_api_key_team_alias", team_id) AS tenant,
    coalesce(end_user, user) AS user,
    members({provider_key: "metadata.user_api_key_alias"}) AS tags,
    if(status = 'failure', 'error', 'ok') AS outcome,
    if(is_served, startTime, NULL) AS sent_at,
    endTime AS ended_at,
    if(is_served, prompt_tokens, NULL) AS input_tokens,
    if(is_served, coalesce(
        "metadata.usage_object.prompt_tokens_details.cached_tokens", "metadata.usage_object.cache_read_input_tokens"
    ), NULL) AS cached_tokens,
    if(is_served, "metadata.usage_object.cache_creation_input_tokens", NULL) AS cache_write_tokens,
    if(is_served, completion_tokens, NULL) AS output_tokens,
    if(is_served, "metadata.usage_object.completion_tokens_details.reasoning_tokens", NULL) AS reasoning_tokens,
    -- LiteLLM also writes 0 for a model whose price it does not know.
    if(is_local OR (spend = 0 AND is_served AND outcome = 'ok'), NULL, spend) AS reported_cost
FROM (
    SELECT
        *,
        coalesce(custom_llm_provider IN (
            'hosted_vllm', 'vllm', 'ollama', 'ollama_chat', 'lm_studio', 'llamafile', 'triton', 'xinference', 'infinity'
        ), false) AS is_local,
        cache_hit IS DISTINCT FROM 'true' AS is_served
    FROM cells
)
