-- One node's tokens and times, by the number of calls that its server was working on.
WITH calls AS (
    SELECT
        *,
        -- The calls that waited inside the server were on the node, but slowed nobody down.
        coalesce(concurrency, 1) * coalesce(1 - server_wait_ms / nullif(server_wait_ms + prefill_ms + reply_ms, 0), 1)
            AS working,
        coalesce(uncached_tokens, 1) AS prompt_weight,
        coalesce(output_tokens, 1) AS decode_weight,
        coalesce(nullif(prompt_tps, 0), CASE WHEN uncached_tokens >= 32 THEN uncached_tokens * 1000 / nullif(prefill_ms, 0) END)
            AS prompt_speed
    FROM {concurrent}
    WHERE locality = 'local' AND {in_range} AND model = $model AND node = $node
        AND hardware IS NOT DISTINCT FROM $hardware AND quantization IS NOT DISTINCT FROM $quantization
        AND decode_tps > 0
)
SELECT
    least(greatest(working, 1), $concurrency_max)::INTEGER AS concurrency,
    count(*) AS calls,
    sum(prompt_weight) FILTER (prompt_speed > 0)::DOUBLE AS prompt_tokens,
    sum(prompt_weight / prompt_speed) FILTER (prompt_speed > 0) AS prompt_s,
    sum(decode_weight)::DOUBLE AS decode_tokens,
    sum(decode_weight / decode_tps) AS decode_s,
    coalesce(max(input_tokens), 0) AS prompt_tokens_max
FROM calls
GROUP BY 1
