-- The calls, with the figures that their senders left out filled in from the others where that is possible.
SELECT
    *,
    (epoch_us(ended_at) - epoch_us(sent_at)) / 1000 AS duration_ms,
    input_tokens - least(coalesce(nullif(cached_tokens, 0), inferred_cached_tokens, 0), input_tokens) AS uncached_tokens,
    coalesce(prompt_ms, first_token_ms, uncached_tokens * 1000 / nullif(prompt_tps, 0)) AS prefill_ms,
    coalesce(decode_ms, output_tokens * 1000 / nullif(decode_tps, 0)) AS reply_ms,
    -- llama.cpp reports no wait for a slot. It is the time that its own timings do not account for.
    CASE
        WHEN source = 'stream' THEN NULL
        WHEN first_token_ms IS NOT NULL THEN first_token_ms - prompt_ms
        WHEN source = 'server' THEN duration_ms - prompt_ms - decode_ms
    END AS unexplained_ms,
    coalesce(server_queued_ms, CASE WHEN unexplained_ms < 0 THEN 0 ELSE unexplained_ms END) AS server_wait_ms
FROM {call}
-- A row that sums up many calls says nothing of any one of them.
WHERE summed_calls IS NULL
