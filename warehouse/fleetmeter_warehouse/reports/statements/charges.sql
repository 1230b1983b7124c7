-- All the calls of a row had the same rates: `epoch` and `tier` are the last price date and prompt length they reached.
SELECT
    tenant,
    provider,
    model,
    {labels}{node} AS priced_node,
    {epoch} AS epoch,
    {tier} AS tier,
    {served} AND cost IS NOT NULL AS charged,
    locality,
    tokens_estimated,
    count(*) AS calls,
    count(*) - count(cost) AS unpriced_calls,
    coalesce(sum(input_tokens), 0) AS input_tokens,
    coalesce(sum(cached_tokens), 0) AS cached_tokens,
    coalesce(sum(cache_write_tokens), 0) AS cache_write_tokens,
    coalesce(sum(output_tokens), 0) AS output_tokens,
    coalesce(sum(reasoning_tokens), 0) AS reasoning_tokens,
    coalesce(sum(epoch_us(ended_at) - epoch_us(sent_at)), 0) AS microseconds,
    coalesce(sum(cost), 0) AS cost,
    sum(greatest(input_tokens - coalesce(cached_tokens, 0) - coalesce(cache_write_tokens, 0), 0)) AS plain_input_tokens
FROM {call}
WHERE {in_range}
GROUP BY ALL
