-- One row for each minute of one model on one node. Its counts, sums and histograms add up over any range.
-- seconds: The calls' time from send to end
SELECT
    minute,
    node,
    provider,
    model,
    CAST(sum(calls) AS BIGINT) AS calls,
    CAST(sum(input_tokens) AS BIGINT) AS input_tokens,
    CAST(sum(output_tokens) AS BIGINT) AS output_tokens,
    CAST(sum(microseconds) AS DECIMAL(24, 0)) * 0.000001 AS seconds,
    CAST(sum(queued_ms_count) AS BIGINT) AS queued_ms_count,
    sum(queued_ms_sum) AS queued_ms_sum,
    CAST(sum(first_token_ms_count) AS BIGINT) AS first_token_ms_count,
    sum(first_token_ms_sum) AS first_token_ms_sum,
    CAST(sum(prompt_tps_count) AS BIGINT) AS prompt_tps_count,
    sum(prompt_tps_sum) AS prompt_tps_sum,
    CAST(sum(decode_tps_count) AS BIGINT) AS decode_tps_count,
    sum(decode_tps_sum) AS decode_tps_sum,
    CAST(sum(concurrency_count) AS BIGINT) AS concurrency_count,
    sum(concurrency_sum) AS concurrency_sum,
    flatten(list(queued_ms_histogram)) AS queued_ms_histogram,
    flatten(list(first_token_ms_histogram)) AS first_token_ms_histogram,
    flatten(list(prompt_tps_histogram)) AS prompt_tps_histogram,
    flatten(list(decode_tps_histogram)) AS decode_tps_histogram
FROM {node_speed}
GROUP BY minute, node, provider, model
