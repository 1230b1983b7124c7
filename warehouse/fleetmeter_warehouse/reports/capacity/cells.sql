-- Sums over the local calls of each model on each node, by period and by level of concurrency.
WITH calls AS (
    SELECT
        *,
        epoch_us(ended_at) // $period_us * $period_us AS period_us,
        -- Whole numbers up to 8, then steps of a fifth or so, which keep a busy GPU's levels few.
        CASE
            WHEN concurrency IS NULL THEN 0
            WHEN concurrency < 8.5 THEN greatest(concurrency, 1)::INTEGER
            ELSE pow(2, round(log2(concurrency) * 4) / 4)::INTEGER
        END AS level,
        CASE WHEN decode_tps > 0 THEN ln(decode_tps) END AS log_tps,
        prefill_ms + reply_ms AS work_ms,
        outcome = 'error' AND coalesce(status, 500) NOT BETWEEN 400 AND 499 AS failed,
        server_wait_ms >= greatest($long_wait_min_ms, $long_wait_share * work_ms) AND server_wait_ms IS NOT NULL AS waited
    FROM {concurrent}
    WHERE locality = 'local' AND {in_range} AND ($models::TEXT[] IS NULL OR model IN (SELECT unnest($models::TEXT[])))
)
SELECT
    node, model, quantization, hardware, period_us, level,
    count(log_tps) AS speed_calls,
    sum(log_tps) AS log_tps,
    sum(log_tps * log_tps) AS log_tps_squared,
    sum(CASE WHEN log_tps IS NOT NULL THEN ln(greatest(concurrency, 1)) END) AS log_concurrency,
    {work_sums},
    count(*) AS calls,
    count_if({served})::BIGINT AS served_calls,
    count_if(failed)::BIGINT AS failed_calls,
    count(coalesce(log_tps, prefill_ms)) AS timed_calls,
    count(queued_ms) AS queued_calls,
    sum(queued_ms) AS queued_ms,
    count_if(queued_ms >= $long_wait_min_ms)::BIGINT AS long_queued_calls,
    count(server_wait_ms) AS server_wait_calls,
    sum(server_wait_ms) AS server_wait_ms,
    count_if(waited)::BIGINT AS long_server_wait_calls,
    count(concurrency) AS concurrency_calls,
    sum(concurrency) AS concurrency,
    count(work_ms) AS split_calls,
    sum(work_ms - reply_ms) AS prompt_ms,
    sum(work_ms - prefill_ms) AS decode_ms,
    count_if(prefill_ms > reply_ms AND coalesce(input_tokens >= $long_prompt_tokens, true))::BIGINT
        AS prefill_heavy_calls,
    max(upstream) AS upstream,
    max(server_gpus) AS server_gpus,
    max(ended_at) AS last_at,
    max(CASE WHEN outcome = 'ok' THEN ended_at END) AS last_ok_at,
    max(CASE WHEN failed THEN ended_at END, $failed_in_a_row) AS last_failures,
    max(CASE WHEN waited THEN ended_at END) AS last_wait_at
FROM calls
GROUP BY node, model, quantization, hardware, period_us, level
