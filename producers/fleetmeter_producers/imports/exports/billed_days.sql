-- A file's remote calls by UTC day and model. Rows with no cost stay apart where they may differ in price.
SELECT
    DATE '1970-01-01' + CAST(ended_at // 86400000000 AS INTEGER) AS day,
    provider,
    model,
    service_tier,
    region,
    prompt_tokens_min,
    CAST(quantities AS VARCHAR) AS quantities,
    reported_currency,
    reported_cost IS NOT NULL AS is_reported,
    if(summed_calls IS NULL, NULL, ended_at) AS middle_us,
    count(*) AS row_count,
    min(coalesce(summed_since, ended_at)) AS since_us,
    max(coalesce(2 * ended_at - summed_since, ended_at)) AS until_us,
    sum(CAST(reported_cost AS DECIMAL(38, 12))) AS reported_cost,
    -- Where every amount is in whole cents, each may have been rounded.
    bool_and(CAST(reported_cost AS DECIMAL(38, 12)) % 0.01 = 0) AS in_cents,
    CAST(sum(coalesce(summed_calls, CAST(outcome IS DISTINCT FROM 'error' AS BIGINT))) AS BIGINT) AS calls,
    CAST(sum(input_tokens) AS BIGINT) AS input_tokens,
    CAST(sum(cached_tokens) AS BIGINT) AS cached_tokens,
    CAST(sum(cache_write_tokens) AS BIGINT) AS cache_write_tokens,
    CAST(sum(output_tokens) AS BIGINT) AS output_tokens
FROM calls
WHERE provider <> 'local'
GROUP BY ALL
