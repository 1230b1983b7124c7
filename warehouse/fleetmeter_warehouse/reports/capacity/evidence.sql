-- For each local model on each node: a `Load` over the range, and `Cell`s that reach back into its past.
WITH calls AS (
    SELECT
        *,
        ended_at >= $since AS in_range,
        CASE
            WHEN in_range THEN greatest(epoch_us(ended_at) // $period_us * $period_us, epoch_us($since))
            ELSE epoch_us(ended_at) // $past_period_us * $past_period_us
        END AS period_us,
        -- Whole numbers up to 8, then steps of a fifth or so, which keep a busy GPU's levels few.
        CASE
            WHEN concurrency IS NULL THEN 0
            WHEN concurrency < 8.5 THEN greatest(concurrency, 1)::INTEGER
            ELSE pow(2, round(log2(concurrency) * 4) / 4)::INTEGER
        END AS level,
        CASE WHEN decode_tps > 0 THEN ln(decode_tps) END AS log_tps,
        prefill_ms + reply_ms AS work_ms,
        server_wait_ms >= greatest($long_wait_min_ms, $long_wait_share * work_ms) AND server_wait_ms IS NOT NULL AS waited
    FROM {measured}
    WHERE locality = 'local' AND ended_at >= $past AND ended_at < $until AND ($model IS NULL OR model = $model)
),
cells AS MATERIALIZED (
    SELECT
        node, model, quantization, hardware, period_us, level,
        period_us >= epoch_us($since) AS in_range,
        count(log_tps) AS speed_calls,
        sum(log_tps) AS log_tps,
        sum(log_tps * log_tps) AS log_tps_squared,
        sum(CASE WHEN log_tps IS NOT NULL THEN ln(greatest(concurrency, 1)) END) AS log_concurrency,
        count(*) AS calls,
        count(coalesce(log_tps, prefill_ms)) AS timed_calls,
        count(queued_ms) AS queued_calls,
        sum(queued_ms) AS queued_ms,
        count_if(queued_ms >= $long_wait_min_ms) AS long_queued_calls,
        count(server_wait_ms) AS server_wait_calls,
        sum(server_wait_ms) AS server_wait_ms,
        count_if(waited) AS long_server_wait_calls,
        count(concurrency) AS concurrency_calls,
        sum(concurrency) AS concurrency,
        count(work_ms) AS split_calls,
        sum(work_ms - reply_ms) AS prompt_ms,
        sum(work_ms - prefill_ms) AS decode_ms,
        count_if(prefill_ms > reply_ms AND coalesce(input_tokens >= $long_prompt_tokens, true)) AS prefill_heavy_calls,
        max(ended_at) AS last_at,
        max(CASE WHEN waited THEN ended_at END) AS last_wait_at
    FROM calls
    GROUP BY node, model, quantization, hardware, period_us, level
),
current_cells AS (
    -- After a change of quantization, the earlier calls are those of another model.
    FROM cells
    QUALIFY quantization IS NULL OR quantization = arg_max(quantization, last_at) OVER (PARTITION BY node, model)
),
speeds AS (
    SELECT
        node, model,
        max(quantization) AS quantization,
        arg_max(hardware, last_at) AS hardware,
        list(COLUMNS(['period_us', 'level', 'speed_calls', 'log_tps', 'log_tps_squared', 'log_concurrency']))
            FILTER (speed_calls > 0)
    FROM current_cells
    GROUP BY node, model
),
loads AS (
    SELECT
        node, model,
        max(last_wait_at) AS last_wait_at,
        coalesce(sum(COLUMNS('_calls$|^calls$')), 0)::BIGINT,
        coalesce(sum(COLUMNS('_ms$|^concurrency$')), 0)
    FROM (SELECT * EXCLUDE (speed_calls) FROM current_cells WHERE in_range)
    GROUP BY node, model
)
FROM speeds JOIN loads USING (node, model)
